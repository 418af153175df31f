"""A Triton repository on a real server, with Triton's own client."""

import queue
import subprocess
import sys

import grpc
import numpy as np
import pytest
from mlserver.codecs import NumpyRequestCodec
from mlserver.grpc.converters import ModelInferRequestConverter

from mlserver_onnx_openvino.config.triton.schema import message_class
from tests.support import graphs, triton_repository, v2
from tests.support.server import PROJECT, Server, eventually
from tests.support.triton_repository import REFUSED

X = np.array([[1, 3, 2]], np.float32)
SERVICE = "/inference.GRPCInferenceService"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return triton_repository.save(tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module")
def served(root):
    with Server(root, openvino_poll_seconds=0.5, openvino_model_control=True) as server:
        yield server.wait()


def index(server):
    items = server.post("/v2/repository/index").json()
    return {(item["name"], item["version"]): item for item in items}


@pytest.mark.parametrize("module", ["http", "grpc"])
def test_the_repository_answers_as_its_configs_say(served, module):
    address = served.grpc_address if module == "grpc" else f"127.0.0.1:{served.port}"
    program = PROJECT / "tests/support/triton_checks.py"
    command = [sys.executable, "-P", program, f"tritonclient.{module}", address]
    run = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_lack_is_named_and_stops_no_other_model(served, name):
    item, words = index(served)[name, "1"], REFUSED[name][1]
    assert item["state"] == "UNAVAILABLE" and words in item["reason"]
    assert served.log.count(item["reason"].rpartition("config.pbtxt")[2]) == 1
    assert not served.get(f"/v2/models/{name}/ready").ok
    assert served.get("/v2/health/ready").ok


def test_the_log_says_once_what_is_ignored_or_not_served(served):
    for words in (
        "are ignored: dynamic_batching.preferred_batch_size\n",
        "specific/3/model.onnx is not served, as the version policy",
        "latest/1/model.onnx is not served, as the version policy",
        "v3/model.onnx is not served, as Triton counts only whole numbers",
        "named/1/model.onnx is not served, as model 'named' serves",
        "output 'negated' has 3 classes but 2 labels",
        "'tuned' runs on OpenVINOExecutionProvider in 3 instance(s)",
    ):
        assert served.log.count(words) == 1, words
    assert served.log.count("is not served") == 4
    assert "does not fit" not in served.log and "Traceback" not in served.log


def test_an_ensemble_s_failure_names_its_step(served):
    reply = served.post("/v2/models/diamond/infer", json=v2.plain(IN=X[:, :2]))
    assert "expected shape [-1, 3]" in reply.json()["error"]
    reply = served.post("/v2/models/stranded/infer", json=v2.plain(IN=X))
    assert reply.status_code == 503 and "model 'scripted'" in reply.text


def test_an_ensemble_follows_its_models_and_loads_them_on_request(served):
    for name in ("product", "diamond"):
        assert served.post(f"/v2/repository/models/{name}/unload").ok
    assert "Model diamond not found" in index(served)["nested", "1"]["reason"]
    assert served.post("/v2/repository/models/diamond/load").ok
    reply = served.post("/v2/models/nested/infer", json=v2.plain(IN=X))
    assert v2.read(reply)["OUT"].tolist() == [13, 27, 19]


def test_the_settings_beat_the_config_and_a_change_of_either_rolls_out(served, root):
    def config():
        return served.get("/v2/models/latest/config").json()

    extra = {"versions": ["1"], "optimize_for": "latency", "log_requests": True}
    graphs.save_settings(root / "latest", extra, max_batch_size=2)
    eventually(
        lambda: config().get("version_policy") == {"specific": {"versions": [1]}}
    )
    assert (config()["max_batch_size"], config()["instance_group"][0]["count"]) == (
        2,
        1,
    )
    file = root / "latest/config.pbtxt"
    good = file.read_text()
    file.write_text(good + "max_batch_sise: 4")
    eventually(lambda: "max_batch_sise" in index(served)["latest", "1"]["reason"])
    assert served.get("/v2/models/latest/ready").ok
    file.write_text(good)
    (root / "latest/model-settings.json").unlink()
    eventually(lambda: served.get("/v2/models/latest").json()["versions"] == ["2"])


def test_a_config_serves_the_newest_version_and_the_outputs_that_it_lists(served, root):
    two_outputs = graphs.adder(2)
    two_outputs.graph.node.append(graphs.node("Neg", "x", "private"))
    two_outputs.graph.output.append(graphs.tensor("private", shape=["n", "k"]))
    for version in ("1", "2", "3_new"):
        graphs.save(root / "plain.tmp" / version, two_outputs)
    (root / "plain.tmp/config.pbtxt").write_text('output { name: "y" }')
    (root / "plain.tmp").rename(root / "plain")
    served.wait("/v2/models/plain/ready")
    assert index(served)["plain", "1"]["reason"] == "not loaded"
    assert served.get("/v2/models/plain").json()["versions"] == ["2"]
    path, body = "/v2/models/plain/infer", v2.plain(x=X)
    assert list(v2.read(served.post(path, json=body))) == ["y"]
    asked = served.post(path, json=body | {"outputs": [{"name": "private"}]})
    assert asked.status_code == 400


def test_load_parameters_are_refused_by_name(server):
    path = "/v2/repository/models/add/load"
    reply = server.post(path, json={"parameters": {"config": "{}", "file:1/m": "AA=="}})
    assert reply.status_code == 400 and "['config', 'file:1/m']" in reply.text
    request = message_class("RepositoryModelUnloadRequest")(model_name="add")
    request.parameters["unload_dependents"].bool_param = True
    with server.channel() as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"{SERVICE}/RepositoryModelUnload")(
            request.SerializeToString()
        )
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "unload_dependents" in raised.value.details()
    assert server.get("/v2/models/add/ready").ok


def test_each_listed_extension_is_one_that_we_have(server):
    assert server.get("/v2").json()["extensions"] == [
        *("binary_tensor_data", "classification", "model_configuration"),
        *("model_repository", "parameters", "statistics"),
    ]
    config = server.get("/v2/models/add/versions/v9/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [-1])
    assert server.get("/v2/models/mnist/config").json()["input"][0]["dims"][0] == -1
    assert server.get("/v2/models/line/config").status_code == 404
    into_memory = [{"name": "y", "parameters": {"shared_memory_region": "out"}}]
    reply = server.post(
        "/v2/models/add/infer", json=v2.plain(x=X) | {"outputs": into_memory}
    )
    assert reply.status_code == 400 and "shared_memory_region" in reply.text


def test_a_failure_is_counted_in_the_statistics(server):
    def failures():
        (found,) = server.get("/v2/models/image/stats").json()["model_stats"]
        return found["inference_stats"]["fail"]

    before = failures()
    server.post("/v2/models/image/infer", json=v2.plain(x=X))
    assert (
        failures()["count"] == before["count"] + 1 and failures()["ns"] > before["ns"]
    )


def test_each_client_gets_its_own_form_of_stream(server):
    request = NumpyRequestCodec.encode_request(X)
    request.inputs[0].name = "x"
    of_mlserver = ModelInferRequestConverter.from_types(request, "add", use_raw=True)
    with server.channel() as channel:
        stream = v2.stub(channel).ModelStreamInfer
        chosen = [("x-stream-form", "mlserver")]
        for replies in (
            stream(iter([of_mlserver])),
            stream(iter([v2.grpc_request("add", x=X)]), metadata=chosen),
        ):
            assert [v2.grpc_read(r)["y"].tolist() for r in replies] == [[[11, 13, 12]]]
        count = v2.grpc_request("count", n=np.array([2], np.int32))
        others = [
            v2.grpc_request("line", x=X[:, :1]),
            v2.grpc_request("subclass", x=X),
            count,
        ]
        replies = [r.infer_response for r in v2.triton_stream(channel, others)]
    found = sorted(
        (r.model_name, len(r.outputs), r.parameters["triton_final_response"].bool_param)
        for r in replies
    )
    assert found == [
        *(("count", 0, True), ("count", 1, False), ("count", 1, False)),
        *(("line", 1, True), ("subclass", 1, True)),
    ]


def test_a_signal_leaves_time_for_late_requests_and_ends_idle_streams(tmp_path, mode):
    graphs.save(tmp_path / "m", graphs.adder(1))
    settings = {"openvino_drain_delay_seconds": 1.5, "openvino_server": mode}
    requests = queue.Queue()
    with Server(tmp_path, **settings) as server, server.wait().channel() as channel:
        replies = v2.triton_stream(channel, iter(requests.get, None))
        requests.put(v2.grpc_request("m", x=X))
        assert not next(replies).error_message
        server.process.terminate()
        eventually(lambda: server.get("/v2/health/ready").status_code == 503)
        assert server.post("/v2/models/m/infer", json=v2.plain(x=X)).ok
        with pytest.raises(grpc.RpcError, match="shutting down"):
            next(replies)
        requests.put(None)
        assert server.process.wait(20) == 0
