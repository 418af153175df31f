import asyncio
import contextlib

import pytest

from mlserver_onnx_openvino.core.errors import Abandoned, Overloaded
from mlserver_onnx_openvino.serving.admission import AdmissionController, Permit
from mlserver_onnx_openvino.serving.memory import Transfer, memory_budget

HALF = memory_budget().capacity // 2
MB = 1 << 20


@pytest.fixture
def holding():
    """Gives a permit of some size, for a new model or for the one that is passed."""
    with contextlib.ExitStack() as stack:

        def hold(size, admission=None):
            permit = stack.enter_context(Permit(admission or AdmissionController(9, 1)))
            permit.charge(size)
            return permit

        yield hold
    assert memory_budget().used.total() == 0


def test_one_model_may_hold_half_of_the_budget_and_gets_it_back(holding):
    admission = AdmissionController(9, 1)
    with holding(HALF, admission):
        with pytest.raises(Overloaded, match="MLSERVER_OPENVINO_MAX_REQUEST_BYTES"):
            holding(MB, admission)
        holding(100, admission)
    holding(HALF - 100, admission)


def test_two_models_that_use_up_the_budget_leave_a_third_its_reserve(holding):
    holding(HALF), holding(HALF)
    holding(HALF // 32)
    with pytest.raises(Overloaded, match="memory budget"):
        holding(HALF // 32 + 1)


def test_only_a_request_that_has_arrived_takes_a_place_in_the_queue(holding):
    admission = AdmissionController(max_queue=0, instances=1)
    first, second = holding(1, admission), holding(1, admission)
    first.enter_queue()
    for late in (second.enter_queue, lambda: holding(1, admission)):
        with pytest.raises(Overloaded, match="max_queue"):
            late()
    first.leave_queue(reply_bytes=MB)
    second.enter_queue()
    assert admission.used_bytes.total() == MB + 1


async def test_a_slow_client_gives_way_and_a_quick_one_does_not(holding):
    admission, transfers = AdmissionController(9, 1), []

    async def wait_for_client(permit):
        with Transfer(permit.release) as transfer:
            transfers.append(transfer)
            await asyncio.Event().wait()

    quick, slow = (
        asyncio.create_task(wait_for_client(holding(HALF // 2, admission)))
        for _ in range(2)
    )
    await asyncio.sleep(0)
    transfers[1].slack = 0
    holding(HALF // 2, admission)
    with pytest.raises(Abandoned, match="too slow"):
        await slow
    with pytest.raises(Overloaded):
        holding(MB, admission)
    assert quick.cancel()


def test_only_a_storm_of_refusals_is_slowed():
    admission = AdmissionController(max_queue=0, instances=1)
    delays = [admission.refusal_delay() for _ in range(20_000)]
    assert max(delays[:300]) == 0
    assert max(delays) == pytest.approx(0.5)
