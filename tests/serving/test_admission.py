import pytest

from mlserver_onnx_openvino.core.errors import Overloaded
from mlserver_onnx_openvino.serving.admission import (
    BUDGET_IN_SIZE_LIMITS,
    AdmissionController,
)
from np_gzip_core.limits import max_request_bytes


def test_the_queue_is_bounded_in_bytes_and_gets_them_back():
    admission, limit = AdmissionController(100, instances=1), max_request_bytes()
    for _ in range(BUDGET_IN_SIZE_LIMITS - 1):
        admission.admit(limit)
    with admission.admit(1) as permit:
        permit.charge(limit - 1)
        with pytest.raises(Overloaded, match="MLSERVER_OPENVINO_MAX_REQUEST_BYTES"):
            admission.admit(1)
        assert admission.in_flight == BUDGET_IN_SIZE_LIMITS
    admission.admit(limit)


def test_only_a_storm_of_refusals_is_slowed():
    admission = AdmissionController(max_queue=0, instances=1)
    delays = [admission.refusal_delay() for _ in range(20_000)]
    assert max(delays[:300]) == 0
    assert max(delays) == pytest.approx(0.5)
