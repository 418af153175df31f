"""The `kserve` SDK's clients against a real server. The argument is their Python."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import graphs
from tests.support.server import Server

with tempfile.TemporaryDirectory() as root:
    graphs.save(Path(root, "echo"), graphs.echo(["FP32", "FP16", "INT64", "BYTES"]))
    for mode in ("fast", "stock"):
        print(f"{mode} mode", flush=True)
        with Server(root, openvino_server=mode) as server:
            client = Path(__file__).with_name("kserve_client.py")
            addresses = [server.wait().url, server.grpc_address]
            subprocess.run([sys.argv[1], "-P", client, *addresses], check=True)
