"""Checks a server that has `triton_repository` with `tritonclient`: MODULE ADDRESS.

Triton itself passes these checks too. This is a program of its own for the reason that
`triton_client.py` gives.
"""

import importlib
import queue
import sys
import time

import numpy as np
import pytest
import requests
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

library = importlib.import_module(sys.argv[1])
client = library.InferenceServerClient(sys.argv[2])
IS_GRPC = sys.argv[1].endswith("grpc")
AS_JSON = {"as_json": True} if IS_GRPC else {}
X = np.array([[1, 3, 2], [6, 4, 5]], np.float32)


def inputs_of(**arrays):
    inputs = []
    for name, array in arrays.items():
        inputs.append(library.InferInput(name, list(np.shape(array)), "FP32"))
        inputs[-1].set_data_from_numpy(np.asarray(array, np.float32))
    return inputs


def infer(model, version="", output="y", top=0, **arrays):
    wanted = [library.InferRequestedOutput(output, class_count=top)]
    result = client.infer(model, inputs_of(**arrays), version, wanted)
    return result.as_numpy(output)


def config_of(model):
    found = client.get_model_config(model, **AS_JSON)
    return found["config"] if IS_GRPC else found


def numbers(values):
    """protobuf's JSON has 64-bit numbers as text."""
    return [int(value) for value in values]


def check_versions():
    for model, versions in {"specific": ["1", "2"], "latest": ["2"]}.items():
        assert client.get_model_metadata(model, **AS_JSON)["versions"] == versions
        assert_array_equal(infer(model, x=X), X + 2)
        for version in "123":
            assert client.is_model_ready(model, version) == (version in versions)
    assert_array_equal(infer("specific", "1", x=X), X + 1)
    with pytest.raises(InferenceServerException):
        infer("specific", "3", x=X)
    assert not client.is_model_ready("unknown")
    assert client.is_server_ready()


def check_files():
    assert_array_equal(infer("named", x=X), X + 5)
    assert_array_equal(infer("external", x=X), X + 6)


def check_labels():
    def classes(output):
        return infer("labelled", output=output, top=2, x=X[:1]).tolist()

    assert classes("same") == [[b"3.000000:1:dog", b"2.000000:2:fish"]]
    assert classes("negated") == [[b"-1.000000:0:first", b"-2.000000:2"]]
    assert classes("plain") == [[b"3.000000:1", b"2.000000:2"]]


def check_reshape():
    square = [[1, 2], [3, 4]]
    assert infer("reshaped", x=square).tolist() == [[[11, 42], [33, 24]]]
    best = infer("reshaped", top=2, x=square).tolist()
    assert best == [b"42.000000:1:ne", b"33.000000:2:sw"]
    metadata = client.get_model_metadata("reshaped", **AS_JSON)
    assert numbers(metadata["inputs"][0]["shape"]) == [2, 2]
    assert numbers(metadata["outputs"][0]["shape"]) == [1, 2, 2]
    with pytest.raises(InferenceServerException, match=r"\[2, ?2\]"):
        infer("reshaped", x=[1, 2, 3, 4])


def check_optional_inputs():
    assert_array_equal(infer("optional", x=X[0]), X[0] + 7)
    assert_array_equal(infer("optional", x=X[0], amount=[1]), X[0] + 1)
    optional = {
        t["name"]: t.get("optional", False) for t in config_of("optional")["input"]
    }
    assert optional == {"x": False, "amount": True}


def check_ensembles():
    product = (X + 1) * (X + 2)
    assert_array_equal(infer("diamond", output="OUT", IN=X), product)
    best = infer("diamond", output="OUT", top=1, IN=X).tolist()
    assert best == [[b"20.000000:1:dog"], [b"56.000000:0:cat"]]
    assert_array_equal(infer("nested", output="OUT", IN=X[:1]), product[0] + 7)
    with_amount = infer("nested", output="OUT", IN=X[:1], AMOUNT=[1])
    assert_array_equal(with_amount, product[0] + 1)
    assert client.get_model_metadata("diamond", **AS_JSON)["platform"] == "ensemble"
    steps = config_of("diamond")["ensemble_scheduling"]["step"]
    assert numbers(step["model_version"] for step in steps) == [-1, 1, -1]


def check_configuration():
    config = config_of("tuned")
    assert (config["name"], config["max_batch_size"]) == ("tuned", 8)
    assert sum(group["count"] for group in config["instance_group"]) == 3
    policy = config["dynamic_batching"]["default_queue_policy"]
    limits = policy["max_queue_size"], policy["default_timeout_microseconds"]
    assert numbers(limits) == [50, 9_000_000]
    (x,) = config["input"]
    assert (x["data_type"], numbers(x["dims"])) == ("TYPE_FP32", [3])
    assert config_of("latest")["version_policy"] == {"latest": {"num_versions": 1}}
    assert not config_of("unbatched").get("max_batch_size")
    with pytest.raises(InferenceServerException):
        config_of("unknown")


def check_statistics():
    def statistics(model):
        (found,) = client.get_inference_statistics(model, **AS_JSON)["model_stats"]
        return found

    def counts(model):
        found = statistics(model)
        times = [found["inference_stats"][key] for key in ("success", "compute_infer")]
        sizes = {int(b["batch_size"]): b for b in found.get("batch_stats", [])}
        times.append(sizes.get(2, {}).get("compute_infer", {}))
        totals = [found.get(key, 0) for key in ("inference_count", "execution_count")]
        return np.array(numbers(totals + [each.get("count", 0) for each in times]))

    before = {model: counts(model) for model in ("product", "diamond", "unbatched")}
    for _ in range(3):
        infer("diamond", output="OUT", IN=X)
        infer("unbatched", x=X[0])
    time.sleep(0.1)  # Triton counts a request after it has answered.
    found = {model: (counts(model) - old).tolist() for model, old in before.items()}
    batches = [6, 3, 3, 3, 3]
    assert found == {
        "product": batches,
        "diamond": batches,
        "unbatched": [3, 3, 3, 3, 0],
    }
    latest = statistics("product")
    assert abs(int(latest["last_inference"]) / 1000 - time.time()) < 60
    spent = {key: int(t.get("ns", 0)) for key, t in latest["inference_stats"].items()}
    assert 0 < spent["compute_infer"] + spent["queue"] < spent["success"]
    everything = client.get_inference_statistics(**AS_JSON)["model_stats"]
    versions = [each["version"] for each in everything if each["name"] == "specific"]
    assert sorted(versions) == ["1", "2"]


def check_a_stream():
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for number in range(40):
        model, name = ("diamond", "IN") if number % 2 else ("latest", "x")
        inputs = inputs_of(**{name: X + number})
        client.async_stream_infer(model, inputs, request_id=str(number))
    for number in range(40):
        result, x = replies.get(timeout=60), X + number
        response = result.get_response()
        assert response.id == str(number)
        assert response.parameters["triton_final_response"].bool_param
        wanted = (x + 1) * (x + 2) if number % 2 else x + 2
        assert_array_equal(result.as_numpy(response.outputs[0].name), wanted)
    for model, name in (("unknown", "x"), ("latest", "z"), ("latest", "x")):
        client.async_stream_infer(model, inputs_of(**{name: X}))
    unknown, misnamed, right = (replies.get(timeout=60) for _ in range(3))
    assert "unknown" in unknown.message() and "z" in misnamed.message()
    assert_array_equal(right.as_numpy("y"), X + 2)
    client.stop_stream()


def check_a_bare_body():
    reply = requests.post(
        f"http://{sys.argv[2]}/v2/models/ragged/infer",
        X.tobytes(),
        headers={"Inference-Header-Content-Length": "0"},
    )
    assert b'"shape":[1,6]' in reply.content
    assert reply.content.endswith((X + 1).tobytes())


check_versions()
check_files()
check_labels()
check_reshape()
check_optional_inputs()
check_ensembles()
check_configuration()
check_statistics()
(check_a_stream if IS_GRPC else check_a_bare_body)()
# Left to the interpreter's exit, this may wait for a thread that no longer runs.
client.close()
