"""Serves a real language model, and drives agent frameworks against it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import exports
from tests.support.server import Server

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(prog="make test-agents", description=__doc__)
    parser.add_argument("environment", type=Path, help="one with Optimum")
    parser.add_argument("frameworks", type=Path, help="one with the frameworks")
    parser.add_argument("--model", type=Path, help="an export whose template has tools")
    options = parser.parse_args()
    export = options.model or exports.export(
        options.environment, exports.SMOL, exports.FOLDER / "smollm2"
    )
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(export, folder := Path(root, "chat"))
        if not options.model:
            # SmolLM2's own template has no place for tools.
            shutil.copy(HERE / "chat_template.jinja", folder)
        with Server(root) as server:
            server.wait(seconds=600)
            command = [
                options.frameworks.absolute() / "bin/python",
                HERE / "clients.py",
            ]
            variables = os.environ | exports.NO_TELEMETRY
            sys.exit(subprocess.call([*command, f"{server.url}/v1"], env=variables))


if __name__ == "__main__":
    main()
