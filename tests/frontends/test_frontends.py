"""Two front ends are one server to their callers."""

import contextlib
import copy
import json
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import numpy as np
import pytest
import requests
from mlserver.grpc import dataplane_pb2 as pb

from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from tests.support import generators, graphs, probe, stalls, v2
from tests.support.graphs import chain, node
from tests.support.server import Server, eventually, is_alive
from tests.support.shared_server import OTHER_RUNTIME, STREAMING_RUNTIME
from tests.support.traffic import amount

X = np.array([[1, 2]], np.float32)
LIMIT = 1 << 20
RESHAPED = """
backend: "onnxruntime"
input {name: "x", data_type: TYPE_FP32, dims: [2], reshape {shape: [1, 2]}}
output {name: "y", data_type: TYPE_FP32, dims: [2], reshape {shape: [1, 2]}}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("frontends")
    for name in ("m", "apart", "reshaped"):
        graphs.save(root / name / "1", graphs.adder(1))
    graphs.save_settings(root / "apart", {"isolation": "process"})
    (root / "reshaped/config.pbtxt").write_text(RESHAPED)
    # OpenVINO adds a window for a length of 900, which no generated request has.
    window = {"kernel_shape": [999], "strides": [1000], "ceil_mode": 1}
    nodes = [
        node("Concat", "x more", "long", axis=2),
        node("MaxPool", "long", "y", **window),
    ]
    graphs.save(
        root / "pool", chain(nodes, [1, 1, "k"], more=np.zeros((1, 1, 1100), "f"))
    )
    probe.save(root / "probe", threads=1, max_queue=1)
    generators.save_decoder_only(root / "writer")
    for name, source in (("Double", OTHER_RUNTIME), ("Count", STREAMING_RUNTIME)):
        folder = root / name.lower()
        graphs.save_settings(folder, implementation=f"{folder.name}.{name}")
        (folder / f"{folder.name}.py").write_text(source)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, openvino_frontends=2, openvino_max_request_bytes=LIMIT) as server:
        yield server.wait()


def clients_of(process):
    return {each.raddr.port for each in process.net_connections() if each.raddr}


@pytest.fixture
def both(server):
    """The server twice, with a connection to the supervisor and one to the other."""
    (frontend,) = server.wait().frontends()
    found = {}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            before, view = clients_of(frontend), copy.copy(server)
            view.http = stack.enter_context(requests.Session())
            view.http.trust_env = False
            assert amount(view) is not None
            found[bool(clients_of(frontend) - before)] = view
        yield found[False], found[True]


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def channels(server):
    """Two in a row, so one to each front end."""
    for _ in range(2):
        with server.channel() as channel:
            yield v2.stub(channel)


def test_each_answers_every_kind_of_model_over_rest(both):
    chat = {"model": "writer", "prompt": "a", "max_tokens": 9, "stream": True}
    for view in both:
        assert [amount(view, name) for name in ("m", "m/versions/1", "apart")] == [
            1
        ] * 3
        flat = view.post("/v2/models/reshaped/infer", json=v2.plain(x=X[0]))
        assert v2.read(flat)["y"].tolist() == [2, 3]
        assert probe.over_rest(view).json()["text_output"] == "4!"
        assert "refused as asked" in probe.over_rest(view, refuse=1).text
        events = view.post("/v1/completions", json=chat).text.split("data: ")[1:-1]
        text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
        assert text == generators.expected("a", 9)
        doubled = view.post("/v2/models/double/infer", json=v2.zipped(x=X))
        assert [y.tolist() for y in v2.read(doubled).values()] == [[[2, 4]]]
        assert view.post("/own/route", json=[1] * 200_000).json() == 200_000
        assert view.post("/own/route", json=[1] * 400_000).status_code == 413
        assert view.get("/v2/models/m").json()["versions"] == ["1"]
        assert view.post("/v2/models/nobody/infer", json={}).status_code == 404
        assert "writer" in view.post("/v1/completions", json=chat | {"model": "?"}).text


def test_each_answers_every_kind_of_model_over_grpc(server):
    count = pb.ModelInferRequest(model_name="count")
    count.inputs.add(name="n", datatype="INT32", shape=[1]).contents.int_contents[:] = [
        30
    ]
    for stub in channels(server):
        for name in ("m", "apart"):
            reply = stub.ModelInfer(v2.grpc_request(name, x=X))
            assert v2.grpc_read(reply)["y"].tolist() == [[2, 3]]
        request = pb.ModelInferRequest(model_name="double", inputs=count.inputs)
        request.parameters["content_type"].string_param = "np"
        assert stub.ModelInfer(request).model_name == "double"
        parts = stub.ModelStreamInfer(iter([count]))
        assert [p.outputs[0].contents.int_contents[0] for p in parts] == [*range(30)]
        assert stub.ServerReady(pb.ServerReadyRequest()).ready
        with pytest.raises(grpc.RpcError, match="Model nobody not found"):
            stub.ModelInfer(v2.grpc_request("nobody", x=X))


def test_models_load_once_and_need_no_supervisor_for_a_request(server, both):
    def ask():
        paths = (f"/v2/models/{name}/generate" for name in ("m", "apart", "reshaped"))
        assert all(both[1].post(path, json={"x": [0, 0]}).ok for path in paths)

    def answers_alone():
        """A copy is opened in the background, after the model's first request."""
        with ThreadPoolExecutor() as pool, paused(server.process):
            return wait([asked := pool.submit(ask)], 1).done and not asked.result()

    (frontend,) = server.frontends()
    eventually(answers_alone)
    assert len(server.model_processes()) == 2
    assert server.log.count("model 'm' runs on") == 1
    assert frontend.memory_full_info().uss < 100e6


def test_metrics_and_statistics_are_sums(server, both):
    def counts():
        (model,) = server.get("/v2/models/apart/stats").json()["model_stats"]
        return np.array(
            [
                model["inference_stats"]["success"]["count"],
                model["execution_count"],
                server.metric("openvino_inference_seconds_count", model="apart"),
                server.metric("model_infer_request_success_total", model="apart"),
                server.metric("openvino_refusals_total", model="apart"),
            ]
        )

    before = counts()
    for view in both:
        assert [amount(view, "apart") for _ in range(3)] == [1] * 3
        assert view.post("/v2/models/apart/infer", json={}).status_code == 400
    assert (counts() - before).tolist() == [6, 6, 6, 6, 2]


def test_they_share_a_models_queue(server, both):
    with ThreadPoolExecutor() as pool, probe.held(both[1]):
        waiting = pool.submit(probe.over_rest, both[0])
        eventually(lambda: server.metric("openvino_requests_in_flight") == 2)
        for _ in range(2):
            server.http.close()
            assert probe.over_rest(server).status_code == 429
    assert waiting.result().ok


def test_they_share_the_memory_budget_and_drop_each_others_slow_clients(server, both):
    large = v2.framed(x=np.ones((1, 250_000), np.float32))
    upload = stalls.http_request("m", x=np.ones((1, 250_000), np.float32))[:-1]
    with contextlib.ExitStack() as stack:
        # Every other connection is the same front end's.
        for _ in range(4):
            stack.enter_context(stalls.send_part(server, upload))
            stack.enter_context(stalls.send_part(server, b"GET"))
        eventually(lambda: server.metric("openvino_held_bytes") > 4e6)
        (frontend,) = server.frontends()
        ports = clients_of(frontend)
        holder = stack.enter_context(stalls.send_part(server, b"GET"))
        eventually(lambda: server.connections() > 9)
        other = both[holder.getsockname()[1] not in clients_of(frontend) - ports]
        eventually(lambda: other.post("/v2/models/m/infer", **large).ok, 30)
    assert server.metric("openvino_refusals_total", model="m", reason="queue_full")
    eventually(lambda: server.metric("openvino_held_bytes") == 0)


def test_none_answers_with_an_old_version_once_the_new_one_serves(server, both, root):
    (frontend,) = server.frontends()
    with ThreadPoolExecutor() as pool:
        with paused(frontend):
            graphs.save(root / "m/2", graphs.adder(2))
            eventually(lambda: amount(both[0]) == 2)
            late = pool.submit(amount, both[1])
        assert late.result() == 2
    assert amount(both[1], "m/versions/1") == 1
    (root / "m/1/model.onnx").unlink()
    eventually(lambda: amount(both[0], "m/versions/1") is None)
    assert amount(both[1], "m/versions/1") is None
    eventually(lambda: "Unloaded version 1 of model 'm'" in server.log)


def test_a_lost_model_process_is_found_again(server, both):
    for process in server.model_processes():
        process.kill()
    eventually(lambda: server.metric("openvino_restarts_total") == 2)
    assert [amount(view, "apart") for view in both] == [1, 1]


def test_a_request_that_moves_one_copy_off_openvino_moves_all(server, both):
    def provider(view):
        reply = view.post("/v2/models/pool/infer", json=v2.plain(x=ones(950)))
        assert v2.read(reply)["y"].size == 3
        return view.get("/v2/models/pool").json()["parameters"]["provider"]

    def ones(count):
        return np.ones((1, 1, count), np.float32)

    def has_a_copy():
        with ThreadPoolExecutor() as pool, paused(server.process):
            request = v2.framed(x=ones(950))
            return wait([pool.submit(both[1].post, path, **request)], 1).done

    path = "/v2/models/pool/infer"
    assert provider(both[1]) == OPENVINO
    eventually(has_a_copy)
    assert v2.read(both[1].post(path, **v2.framed(x=ones(900))))["y"].size == 2
    eventually(lambda: provider(both[0]) == CPU)
    assert server.metric("openvino_fallbacks_total", scope="model") == 1


def test_a_lost_front_end_gives_up_its_share_and_comes_back(server, both, tmp_path):
    (frontend,) = server.frontends()
    answered = server.metric("openvino_inference_seconds_count")
    started, release = tmp_path / "started", tmp_path / "release"
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(
            probe.over_rest, both[1], touch=str(started), until=str(release)
        )
        eventually(started.exists)
        frontend.kill()
        assert isinstance(lost.exception(), requests.ConnectionError)
    eventually(lambda: server.metric("openvino_frontend_restarts_total") == 1)
    assert server.metric("openvino_requests_in_flight") == 0
    release.touch()
    for _ in range(4):
        server.http.close()
        assert amount(server, "apart") == 1
    assert server.wait().frontends() != [frontend]
    assert server.metric("openvino_inference_seconds_count") == answered + 4
    assert "front end 1 was killed by SIGKILL" in server.log


def test_one_drain_finishes_the_requests_of_all(server, both):
    (frontend,) = server.frontends()
    idle = copy.copy(both[0])
    with probe.held(both[1]) as request:
        # A service manager signals every process.
        for process in (server.process, frontend):
            process.terminate()
        eventually(lambda: idle.post("/v2/models/m/infer").status_code == 503)
        assert idle.get("/v2/health/live").ok
    assert request.result().json()["text_output"] == "4!"
    assert server.process.wait(30) == 0 and not is_alive(frontend)
    assert "Traceback" not in server.log
