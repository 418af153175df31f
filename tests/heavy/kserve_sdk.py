"""The `kserve` SDK's clients against a real server. The argument is their Python."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import graphs
from tests.support.server import Server

with tempfile.TemporaryDirectory() as root:
    graphs.save(Path(root, "echo"), graphs.echo(["FP32", "FP16", "INT64", "BYTES"]))
    with Server(root) as server:
        client = Path(__file__).with_name("kserve_client.py")
        addresses = [server.wait().url, server.grpc_address]
        sys.exit(subprocess.call([sys.argv[1], "-P", client, *addresses]))
