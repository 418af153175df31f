import functools
import itertools
import math
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from mlserver_onnx_openvino.config.files import ModelFiles
from mlserver_onnx_openvino.config.settings import ModelOptions, parse_options
from mlserver_onnx_openvino.core import child
from mlserver_onnx_openvino.core.messages import InferRequest
from mlserver_onnx_openvino.engine.runner import Runner
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.engine.workspace import Workspace
from mlserver_onnx_openvino.loading.kinds import Inspection
from mlserver_onnx_openvino.loading.loader import load_backend
from mlserver_onnx_openvino.loading.verified import verify
from mlserver_onnx_openvino.protocols.v2.replies import output_tensors
from mlserver_onnx_openvino.verification.request import VerifyRequest
from tests.support import graphs
from tests.support.hub import texts
from tests.support.server import Server

pytest_plugins = ["tests.support.shared_server"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Loads in this process verify each time. The servers share a cache of this run's own.
os.environ["MLSERVER_OPENVINO_CACHE_DIR"] = ""


@pytest.fixture(scope="session", autouse=True)
def servers_cache(tmp_path_factory):
    Server.cache = str(tmp_path_factory.getbasetemp() / "verified")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a file in one process, and all that use the shared servers in the same."""
    sharing = {item.path for item in items if "started" in item.fixturenames}
    for item in items:
        group = "shared" if item.path in sharing else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="module", params=["fast", "stock"])
def mode(request):
    """The value of MLSERVER_OPENVINO_SERVER."""
    return request.param


def in_this_process(function, folder, *rest, run_child=child.run_child):
    if "converter" in function:  # It changes the process's folders and logging.
        return run_child(function, folder, *rest)
    child.answer(function, folder)
    return 0, ""


class Loaded:
    """A model on real sessions, without a server around it."""

    def __init__(self, backend):
        self.backend = backend
        self.placement = backend.info.placement

    async def result(self, inputs, deadline=math.inf, **parameters):
        deadline = min(deadline, 1e9)
        return await self.infer(
            InferRequest("test", inputs, parameters, False, deadline)
        )

    async def infer(self, request):
        """The result also gets its outputs as V2's callers see them."""
        result = await self.backend.infer(request)
        result.outputs = output_tensors(result)
        return result

    async def __call__(self, **inputs):
        return (await self.result(inputs)).outputs

    async def generate(self, prompt, **parameters):
        result = await self.result({"text_input": texts(prompt)}, **parameters)
        return result.outputs["text_output"][0].decode()

    def stream(self, prompt, deadline=1e9, **parameters):
        inputs = {"text_input": texts(prompt)}
        request = InferRequest("test", inputs, parameters, False, deadline)
        return self.backend.stream(request)


@pytest.fixture
async def load(tmp_path):
    backends, numbers = [], itertools.count()

    async def load_model(model, folder=None, max_batch_size=0, **extra):
        folder = folder or tmp_path / f"model{next(numbers)}"
        if model is not None:
            graphs.save(folder, model)
        backend = await load_backend(
            "m",
            ModelFiles.locate(folder),
            parse_options(ModelOptions, extra),
            cpus=2,
            max_batch_size=max_batch_size,
        )
        backends.append(backend)
        return Loaded(backend)

    yield load_model
    for backend in backends:
        await backend.close()


@pytest.fixture
def load_here(load, monkeypatch):
    """As `load`, but all in this process, which is many times quicker."""
    monkeypatch.setattr(child, "run_child", in_this_process)
    return functools.partial(load, isolation="none")


class Opened:
    """A verified model's runner. `diverted` is about the last request."""

    def __init__(self, plan, runner):
        self.plan, self._runner, self.diverted = plan, runner, None

    @property
    def placement(self):
        return self._runner.placement

    def __call__(self, **inputs):
        self.plan.signature.check(inputs, "m")
        run = self._runner.run(0, inputs)
        self.diverted = run.diverted
        return run.outputs


@pytest.fixture
def open_model(tmp_path):
    """As `load`, but many times quicker, as it verifies in this process."""
    numbers = itertools.count()

    def open_it(model, **settings):
        """`model` may be the path of a file. The keywords are those of `Tuning`."""
        folder, tuning = tmp_path / f"opened{next(numbers)}", Tuning(**settings)
        folder.mkdir()
        path = graphs.save(folder, model) if hasattr(model, "graph") else model
        with mock.patch.object(child, "run_child", in_this_process):
            plan = verify(Inspection(VerifyRequest(path, tuning)), folder).plan
        return Opened(plan, Runner("m", plan, tuning, Workspace(folder)))

    return open_it
