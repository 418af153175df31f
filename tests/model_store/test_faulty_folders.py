"""What is wrong with one folder stays with it, and shows nothing of the server."""

import contextlib
import os
import resource

import psutil
import pytest

from tests.support import graphs, hub
from tests.support.server import Server, eventually
from tests.support.traffic import amount


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("with space")
    graphs.save(root / "m/1", graphs.adder(1))
    graphs.save(root / "m/1_backup", graphs.adder(-1))
    graphs.save_settings(root / "m/1_backup", name="m")
    hub.write(root / "torch", modules=hub.modules("Pooling", "Dense"), pooling={})
    (root / "torch/2_Dense").mkdir()
    for folder in ("torch", "torch/2_Dense"):
        (root / folder / "model.safetensors").write_bytes(b"weights")
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as server:
        yield server.wait()


def entries(server, name):
    items = server.post("/v2/repository/index").json()
    return {item.get("version"): item for item in items if item["name"] == name}


def reason(server, name, version=None):
    def failure():
        found = entries(server, name).get(version, {}).get("reason")
        return found != "not loaded" and found

    return eventually(failure)


def test_a_backup_is_not_served(server):
    assert (amount(server), list(entries(server, "m"))) == (1, ["1"])


def test_a_folder_that_is_not_converted_says_how(server):
    assert list(entries(server, "torch")) == [None]
    assert "Use an ONNX conversion" in reason(server, "torch")
    assert "torch holds model.safetensors" in server.log


def test_links_and_pipes_stop_no_other_rollout(server, root):
    for name in ("loop", "pipe", "settings", "uri"):
        (root / name).mkdir()
    (root / "loop/model.onnx").symlink_to("model.onnx")
    os.mkfifo(root / "pipe/model.onnx")
    os.mkfifo(root / "settings/model-settings.json")
    graphs.save_settings(root / "uri", parameters={"uri": "a\0"})
    graphs.save(root / os.fsdecode(b"caf\xe9"), graphs.adder(1))
    for name, words in [
        ("loop", "symbolic links"),
        ("pipe", "not a regular file"),
        ("settings", "not a regular file"),
        ("uri", "no valid path"),
    ]:
        assert words in reason(server, name)
    graphs.save(root / "later", graphs.adder(5))
    server.wait("/v2/models/later/ready")
    assert server.metric("openvino_model_provider", model="later") == 1


def test_replies_have_paths_from_the_model_s_folder(server, root):
    graphs.save(root / "cut/1", graphs.adder(1)).write_bytes(b"junk")
    assert ": 1/model.onnx is corrupt" in reason(server, "cut", "1")
    assert f"{root}/cut/1/model.onnx is corrupt" in server.log
    hub.save(root / "text.tmp", hub.encoder(own_vector=True), config={})
    (root / "text.tmp/tokenizer.json").write_text("{")
    (root / "text.tmp").rename(root / "text")
    facts = server.wait("/v2/models/text/ready").get("/v2/models/text").json()
    assert ": tokenizer.json is not a valid" in facts["parameters"]["task_error"]


def test_a_hard_link_is_no_change_but_new_contents_are(server, root):
    path = graphs.save(root / "linked", graphs.adder(1))
    server.wait("/v2/models/linked/ready")
    os.link(path, root / ".link")
    # The polls that find this model have seen the link too.
    graphs.save(root / "witness", graphs.adder(1))
    server.wait("/v2/models/witness/ready")
    assert entries(server, "linked")[None]["state"] == "READY"
    assert server.metric("openvino_reloads_total", model="linked") == 1
    before = path.stat()
    path.write_bytes(graphs.adder(2).SerializeToString())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.link(path, root / ".other link")
    eventually(lambda: amount(server, "linked") == 2)
    assert "loaded again, for a change in the files ['model.onnx']" in server.log


@contextlib.contextmanager
def limited(server, kind, value):
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(kind)
    process.rlimit(kind, (value, usual[1]))
    try:
        yield
    finally:
        process.rlimit(kind, usual)


def test_a_load_that_lacked_space_is_tried_again(server, root):
    with limited(server, resource.RLIMIT_FSIZE, 200_000):
        graphs.save(root / "large", graphs.heavy(300))
        assert "run out of space in TMPDIR" in reason(server, "large")
    server.wait("/v2/models/large/ready", seconds=60)


def test_a_lack_of_descriptors_unloads_nothing(server, root):
    with limited(server, resource.RLIMIT_NOFILE, 3):
        graphs.save(root / "m/2", graphs.adder(2))
        eventually(lambda: "Too many open files" in server.log)
    eventually(lambda: amount(server) == 2)
    assert "Unloaded" not in server.log
