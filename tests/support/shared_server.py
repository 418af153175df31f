"""The `server` fixture: real servers with many models, shared by all test files."""

import contextlib
import functools
import shutil

import joblib
import pytest
from sklearn.linear_model import LinearRegression

from tests.support import graphs, probe, v2
from tests.support.server import PROJECT, Server

LIMIT = 8 << 20
SETUPS = {
    # Changes on disk are not under test here, and several servers run at once.
    "our repository, no workers": {"openvino_poll_seconds": 0},
    "mlserver's defaults": dict.fromkeys(
        ["parallel_workers", "debug", "model_repository_implementation"]
    ),
}
SUBCLASS = """
from mlserver_onnx_openvino import OpenVINOModel

class Renamed(OpenVINOModel):
    async def predict(self, payload):
        response = await super().predict(payload)
        response.outputs[0].name = "renamed"
        return response
"""
OTHER_RUNTIME = """
from mlserver import MLModel
from mlserver_np_gzip import NumpyGzipRequestCodec as Codec

class Double(MLModel):
    async def predict(self, payload):
        return Codec.encode_response(self.name, self.decode_request(payload) * 2)
"""
STREAMING_RUNTIME = """
from mlserver import MLModel
from mlserver.handlers import custom_handler
from mlserver.types import InferenceResponse, ResponseOutput

class Count(MLModel):
    async def predict_stream(self, payloads):
        async for payload in payloads:
            headers = {"x-colour-seen": payload.parameters.headers.get("x-colour", "")}
            for n in range(payload.inputs[0].data[0]):
                output = ResponseOutput(name="n", datatype="INT32", shape=[1], data=[n])
                fields = {"outputs": [output], "parameters": {"headers": headers}}
                yield InferenceResponse(model_name=self.name, **fields)

    @custom_handler(rest_path="/own/route")
    async def own(self, numbers: list[int]) -> int:
        return sum(numbers)
"""


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(PROJECT / "models/mnist-onnx-openvino/v0.1.0", root / "mnist")
    graphs.save_settings(root / "mnist")
    graphs.save(root / "echo", graphs.echo(v2.DATATYPES))
    graphs.save_settings(root / "echo")
    graphs.save(root / "image", graphs.adder(1, ["n", 3, "h", "w"]))
    graphs.save_settings(root / "image")
    for version in (9, 10):
        folder = root / f"add/v{version}"
        graphs.save(folder, graphs.adder(version))
        graphs.save_settings(
            folder,
            {"log_requests": True},
            {"version": f"v{version}"},
            name="add",
            max_batch_size=8,
            max_batch_time=5,
        )
        (folder / "labels.txt").write_text("cat\ndog\nété\n")
    probe.save(root / "probe", threads=1, max_queue=2)
    graphs.save(root / "subclass", graphs.adder(1))
    graphs.save_settings(root / "subclass", implementation="subclass.Renamed")
    (root / "subclass/subclass.py").write_text(SUBCLASS)
    graphs.save_settings(root / "double", implementation="double.Double")
    (root / "double/double.py").write_text(OTHER_RUNTIME)
    # MLServer cannot stream from its workers, so this model stays out of them.
    graphs.save_settings(
        root / "count", implementation="count.Count", parallel_workers=0
    )
    (root / "count/count.py").write_text(STREAMING_RUNTIME)
    graphs.save_settings(root / "line", implementation="mlserver_sklearn.SKLearnModel")
    joblib.dump(LinearRegression().fit([[0], [1]], [1, 3]), root / "line/model.joblib")
    return root


@pytest.fixture(scope="session")
def started(model_folder):
    """Starts each kind of server once. pytest would restart it for every test file."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(setup, mode):
            ours = {"openvino_max_request_bytes": LIMIT, "openvino_server": mode}
            ours["openvino_model_control"] = True
            server = Server(model_folder, **SETUPS[setup], **ours)
            return stack.enter_context(server).wait()

        yield start


@pytest.fixture(params=SETUPS)
def server(request, mode, started):
    running = started(request.param, mode)
    # The server may be about to close a connection that an earlier test left idle.
    running.http.close()
    return running
