"""What pip and the image are told."""

import json
import os
import re
import subprocess
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tests.support.server import PROJECT

PACKAGE = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
OURS = {r.name: r.specifier for r in map(Requirement, PACKAGE["dependencies"])}


def test_the_bounds_leave_an_older_pip_nothing_to_search():
    """It tries the newest protobuf first, and then each release of OpenTelemetry."""
    assert "7.0" not in OURS["protobuf"]
    for theirs in map(Requirement, requires("mlserver")):
        if theirs.name.startswith("opentelemetry"):
            oldest = next(s.version for s in theirs.specifier if s.operator == ">=")
            assert not OURS[theirs.name].contains(oldest, prereleases=True)


def test_the_plain_onnx_runtime_has_the_calls_that_we_make():
    assert "1.23.2" not in OURS["onnxruntime"]


@pytest.mark.parametrize(
    ("variables", "folder"),
    [({}, "/opt/empty"), ({"MLSERVER_MODELS_DIR": "/mnt/my models"}, "/mnt/my models")],
)
def test_the_image_starts_in_the_folder_that_seldon_names(tmp_path, variables, folder):
    (tmp_path / "mlserver").write_text('#!/bin/sh\nprintf "%s|" "$@"')
    (tmp_path / "mlserver").chmod(0o755)
    text = (PROJECT / "deploy/Dockerfile").read_text()
    command = json.loads(re.search(r"^CMD (.*)", text, re.M)[1])
    variables = variables | {"PATH": f"{tmp_path}:{os.defpath}"}
    assert (
        subprocess.check_output(command, env=variables, text=True) == f"start|{folder}|"
    )
