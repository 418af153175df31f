"""An ensemble over real handles, whose models answer when a test lets them."""

import asyncio
import time

import pytest

from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.config.triton.model_config import (
    DeclaredTensor,
    EnsembleStep,
    TritonConfig,
)
from mlserver_onnx_openvino.core.errors import InvalidRequest, Overloaded
from mlserver_onnx_openvino.core.messages import InferRequest, InferResult
from mlserver_onnx_openvino.protocols.interface import ContentTypes, ModelInterface
from mlserver_onnx_openvino.serving.ensemble import EnsembleBackend
from mlserver_onnx_openvino.serving.handle import ModelHandle
from tests.support.backends import PLACEMENT, SIGNATURE, PartsBackend
from tests.support.graphs import longs

(X,) = SIGNATURE.inputs
ANY = DeclaredTensor(X.datatype, X.shape)


class Held(PartsBackend):
    """Adds one to `x`, once its `answer` is set."""

    def __init__(self, name):
        super().__init__()
        self.arrived, self.answer = asyncio.Future(), asyncio.Future()
        interface = ModelInterface(name, None, self.info, ContentTypes())
        self.handle = ModelHandle(interface, self, ModelOptions(max_queue=0))

    async def infer(self, request):
        self.arrived.set_result(request)
        await self.answer
        return InferResult({"x": request.inputs["x"] + 1}, 0, 0, PLACEMENT)


def step(model, source, result):
    return EnsembleStep(model, None, {"x": source}, {"x": result})


@pytest.fixture
async def models():
    return {name: Held(name) for name in ("slow", "quick", "next")}


def start(models, tmp_path, deadline):
    steps = (
        step("slow", "in", "a"),
        step("quick", "in", "mid"),
        step("next", "mid", "b"),
    )
    config = TritonConfig(
        tmp_path, inputs={"in": ANY}, outputs={"a": ANY, "b": ANY}, steps=steps
    )
    ensemble = EnsembleBackend("e", config, lambda name, _: models[name].handle)
    inputs = {"in": longs(0)}
    return asyncio.create_task(
        ensemble.infer(InferRequest("id7", inputs, {}, False, deadline))
    )


async def test_a_step_waits_only_for_its_own_inputs(models, tmp_path):
    deadline = time.monotonic() + 5
    running = start(models, tmp_path, deadline)
    await asyncio.gather(models["slow"].arrived, models["quick"].arrived)
    assert not models["next"].arrived.done()
    models["quick"].answer.set_result(None)
    request = await models["next"].arrived
    assert (request.id, request.deadline) == ("id7", deadline)
    assert [m.handle.admission.in_flight.total() for m in models.values()] == [1, 0, 1]
    for name in ("next", "slow"):
        models[name].answer.set_result(None)
    outputs = (await running).outputs
    assert (outputs["a"].tolist(), outputs["b"].tolist()) == ([1], [2])


async def test_a_failed_step_is_named_and_ends_the_others(models, tmp_path):
    running = start(models, tmp_path, 1e9)
    await models["slow"].arrived
    models["quick"].answer.set_exception(InvalidRequest("too odd"))
    with pytest.raises(InvalidRequest, match="step of model 'quick': too odd"):
        await running
    await asyncio.sleep(0)
    assert models["slow"].answer.cancelled() and not models["next"].arrived.done()
    assert not any(m.handle.admission.unanswered for m in models.values())
    assert models["quick"].handle.metrics.refusals["invalid"] == 1


async def test_a_step_s_full_queue_refuses_the_request(models, tmp_path):
    with models["next"].handle.acquire(), pytest.raises(Overloaded):
        await start(models, tmp_path, 1e9)
    assert not models["slow"].arrived.done()


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (EnsembleStep("slow", None, {"z": "in"}, {}), "among ['x'] in input_map"),
        (EnsembleStep("slow", None, {}, {"x": "a"}), "input_map lacks ['x']"),
        (step("e", "x", "x"), "among its own steps"),
    ],
)
async def test_steps_that_cannot_work_leave_it_unready(models, tmp_path, wrong, words):
    config = TritonConfig(
        tmp_path, inputs={"x": ANY}, outputs={"x": ANY}, steps=(wrong,)
    )
    handles = {"slow": models["slow"].handle}
    ensemble = EnsembleBackend("e", config, lambda name, _: handles[name])
    interface = ModelInterface("e", None, ensemble.info, ContentTypes())
    handles["e"] = ModelHandle(interface, ensemble, ModelOptions())
    assert words in ensemble.problem()
