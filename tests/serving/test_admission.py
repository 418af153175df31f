import pytest

from mlserver_onnx_openvino.core.errors import Overloaded
from mlserver_onnx_openvino.serving.admission import LIMITS_HELD, AdmissionController
from np_gzip_core.limits import max_request_bytes


def test_the_queue_is_bounded_in_bytes_and_gets_them_back():
    gate = AdmissionController(max_queue=100, instances=1)
    tickets = [gate.enter() for _ in range(LIMITS_HELD)]
    for ticket in tickets:
        ticket.charge(max_request_bytes())
    with pytest.raises(Overloaded, match="MLSERVER_OPENVINO_MAX_REQUEST_BYTES"):
        gate.enter().charge(1)
    tickets[0].release()
    gate.enter().charge(max_request_bytes())


def test_only_a_storm_of_refusals_is_slowed():
    gate = AdmissionController(max_queue=0, instances=1)
    pauses = [gate.pause_before_refusal() for _ in range(20_000)]
    assert max(pauses[:300]) == 0
    assert max(pauses) == pytest.approx(0.5)
