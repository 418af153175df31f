import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import v2
from tests.support.server import MLSERVER, PROJECT


@pytest.mark.parametrize("module", ["http", "http.aio", "grpc", "grpc.aio"])
def test_tritonclient_with_its_defaults(server, module):
    address = server.grpc_address if "grpc" in module else f"127.0.0.1:{server.port}"
    program = PROJECT / "tests/support/triton_client.py"
    command = [sys.executable, "-P", program, f"tritonclient.{module}", address]
    run = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr
    assert "expected inputs ['x'], got ['z']" in run.stdout


def test_mlserver_infer(server, tmp_path):
    requests, replies = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text(json.dumps(v2.plain(x=np.ones((1, 2), np.float32))) + "\n")
    address = f"127.0.0.1:{server.port}"
    options = ["-u", address, "-m", "add", "-i", requests, "-o", replies]
    subprocess.run([MLSERVER, "infer", *options], check=True, capture_output=True)
    assert json.loads(replies.read_text())["outputs"][0]["data"] == [11, 11]
