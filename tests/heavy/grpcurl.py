"""Go's gRPC client against a real server in both modes, by reflection."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import graphs, probe
from tests.support.server import Server

SERVICE = "inference.GRPCInferenceService"


def grpcurl(server, method, *requests, options=()):
    command = [
        "grpcurl",
        "-plaintext",
        *options,
        "-d",
        "@",
        server.grpc_address,
        method,
    ]
    text = "\n".join(map(json.dumps, requests))
    run = subprocess.run(
        command, input=text, capture_output=True, text=True, timeout=60
    )
    return run.stdout + run.stderr


def add(values, model="add"):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, len(values)]}
    inputs = [tensor | {"contents": {"fp32_contents": values}}]
    return {"model_name": model, "inputs": inputs}


def check(server):
    infer = f"{SERVICE}/ModelInfer"
    assert SERVICE in grpcurl(server, "list").split()
    assert '"SERVING"' in grpcurl(server, "grpc.health.v1.Health/Check", {})
    for count in (2, 500_000):
        (output,) = json.loads(grpcurl(server, infer, add([1] * count)))["outputs"]
        assert output["contents"]["fp32_contents"] == [2] * count
    headers = ["-v", "-H", "x-request-id: mine", "-H", "key-bin: AAE"]
    assert "x-request-id: mine" in grpcurl(server, infer, add([1]), options=headers)
    streamed = grpcurl(server, f"{SERVICE}/ModelStreamInfer", add([4]), add([6]))
    assert [word for word in streamed.split() if word.isdigit()] == ["5", "7"]
    missing = grpcurl(server, infer, add([1], "日本 100%"))
    assert "Code: NotFound\n  Message: Model 日本 100% not found" in missing
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    text = {"inputs": [tensor | {"contents": {"bytes_contents": ["YWJj"]}}]}
    with probe.held(server):
        late = grpcurl(
            server, infer, text | {"model_name": "probe"}, options=["-max-time", "1"]
        )
    assert "DeadlineExceeded" in late, late


def main():
    if not shutil.which("grpcurl"):
        sys.exit("grpcurl is missing: conda-forge has it")
    with tempfile.TemporaryDirectory() as root:
        graphs.save(Path(root, "add"), graphs.adder(1))
        probe.save(Path(root, "probe"), threads=1)
        for mode in ("fast", "stock"):
            with Server(root, openvino_server=mode) as server:
                check(server.wait())
            print(f"{mode}: passed")


if __name__ == "__main__":
    main()
