"""The manual stays true to the code."""

import json
import re
import shlex
import shutil

import pytest

from mlserver_onnx_openvino.config.server_settings import ServerSettings
from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.tasks.registry import TASKS
from np_gzip_core.limits import SETTING as SIZE_LIMIT
from tests.support.server import PROJECT, Server

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]


def section(page, heading):
    rest = (PROJECT / "docs" / page).read_text().split(f"## {heading}\n")[1]
    return rest.split("\n## ")[0]


def table(page, heading):
    """The first two columns of the rows under a heading."""
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section(page, heading), re.M))


def test_every_setting_is_listed_with_its_default():
    rows = table("settings.md", "`parameters.extra`")
    listed = {key: json.loads(default.strip("`")) for key, default in rows.items()}
    assert listed == ModelOptions().model_dump()


def test_every_variable_is_listed():
    used = [f"MLSERVER_OPENVINO_{key.upper()}" for key in ServerSettings.model_fields]
    assert set(table("settings.md", "The server")) == {*used, SIZE_LIMIT, "TMPDIR"}


@pytest.mark.parametrize("name", TASKS)
def test_every_pipeline_option_is_listed(name):
    options = TASKS[name].options_type.model_fields
    listed = set(table("pipelines.md", f"`{name}`"))
    # The options that a task shares with another follow a link to that one.
    _, _, shared = section("pipelines.md", f"`{name}`").partition("It also has the")
    listed |= set(re.findall(r"`(\w+)`(?!])", shared))
    assert listed == set(options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
        anchors = [re.sub(r"[^\w ]", "", text).replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors]


def test_a_fresh_checkout_serves_and_reads_the_readme_s_seven(tmp_path):
    # The checkout's settings.json has fixed ports.
    local = shutil.ignore_patterns(".*", "__pycache__", "models", "settings.json")
    shutil.copytree(PROJECT, tmp_path, ignore=local, dirs_exist_ok=True)
    example = "models/mnist-onnx-openvino"
    shutil.copytree(PROJECT / example, tmp_path / example)
    readme = (PROJECT / "README.md").read_text()
    _, url, _, body = shlex.split(re.search(r"curl [^`]*", readme)[0])
    with Server(tmp_path) as server:
        reply = server.wait().post(url.removeprefix("http://127.0.0.1:8080"), data=body)
        assert "WARNING" not in server.log
    assert reply.json()["model_version"] == "v0.1.0"
    assert re.fullmatch(r"0\.9999\d\d:7", reply.json()["outputs"][0]["data"][0])
