import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.versions import version_key
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.model_store.catalogue import Catalogue
from tests.support.graphs import RUNTIME
from tests.support.strategies import with_bytes_changed, with_one_value_changed

SETTINGS = "model-settings.json"
FOREIGN = {"implementation": "mlserver_sklearn.SKLearnModel"}
FULL = {
    "name": "m",
    "implementation": RUNTIME,
    "max_batch_size": 4,
    "parameters": {"uri": ".", "version": "1", "extra": {"versions": ["1"]}},
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def write(root, files):
    for name, content in (
        files if isinstance(files, dict) else dict.fromkeys(files)
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (root / name).write_bytes(data)
    return Catalogue(root)


def versions(catalogue):
    return {
        name: [e.version for e in found] for name, found in catalogue.scan().items()
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["model.onnx"], {"root": [None]}),
        (["onnx/model.onnx", "onnx/q.onnx", "ir/m.xml", "ir/m.bin"], {"root": [None]}),
        (
            ["1/model.onnx", "10/a.onnx", "9/onnx/model.onnx"],
            {"root": ["10", "9", "1"]},
        ),
        (["a/1/model.onnx", "models/b/any.onnx"], {"a": ["1"], "b": [None]}),
        (
            ["3d-unet/v2/model.onnx", "2024/1/m.onnx"],
            {"3d-unet": ["v2"], "2024": ["1"]},
        ),
        (["a/1/model.onnx", "a/2.tmp/model.onnx", "a/3/readme.md"], {"a": ["1"]}),
        ([".a/model.onnx", "venv/pyvenv.cfg", "venv/x.onnx"], {}),
        (["a/model.onnx", "b/c/d/model.onnx"], {"a": [None]}),
        (["onnx/iris/1/model.onnx", "onnx/iris/2/m.onnx"], {"iris": ["2", "1"]}),
        (["artifacts/model/model.onnx", "artifacts/model/x/m.onnx"], {"model": [None]}),
        (["a/1/model.onnx/model.onnx"], {"a": ["1"]}),
        (
            {
                SETTINGS: {"name": "x", "parameters": {"uri": "models/a"}},
                "models/a/1/m.onnx": 0,
            },
            {"x": ["1"]},
        ),
        ({f"deep/er/a/{SETTINGS}": {}, "deep/er/a/m.onnx": 0}, {"a": [None]}),
        (
            {
                f"a/1/{SETTINGS}": {"name": "b", "parameters": {"version": "v7"}},
                "a/1/m.onnx": 0,
            },
            {"b": ["v7"]},
        ),
        ({f"a/{SETTINGS}": FOREIGN, "a/1/model.onnx": 0}, {"a": [None]}),
        (
            {
                f"a/{v}/{SETTINGS}": FOREIGN
                | {"name": "a", "parameters": {"version": v}}
                for v in "12"
            },
            {"a": ["2", "1"]},
        ),
    ],
)
def test_layouts(root, files, expected):
    assert versions(write(root, files)) == expected


def test_a_deep_model_stays_when_another_is_added_further_up(root):
    catalogue = write(root, ["x/y/a/model.onnx"])
    assert set(catalogue.scan()) == {"a"}
    write(root, ["b/model.onnx"])
    assert set(catalogue.scan()) == {"a", "b"}


@pytest.mark.parametrize(
    "below", ["", "models--o--bert", "models--o--bert/snapshots/2f"]
)
def test_a_snapshot_from_the_hub_has_its_model_s_name(root, below):
    files = {f"snapshots/{commit}/onnx/model.onnx": 0 for commit in ("2f", "9a")}
    write(root / "models--o--bert", files | {"refs/main": b"2f"})
    ((name, (entry,)),) = Catalogue(root / below).scan().items()
    assert (name, entry.version, entry.location.name) == ("bert", None, "2f")


def test_each_file_that_is_not_served_gets_one_line_that_says_why(root):
    reasons = {
        "a/model.onnx": "has version folders",
        "a/1/model.onnx": "version policy",
        "a/2/quantised.onnx": "serves",
        "a/2/old/model.onnx": "serves",
        "a/3.bak/model.onnx": "'3.bak' marks a backup",
        "b/c/d/model.onnx": "not where models are looked for",
        "twin/2/model.onnx": "has the same name",
    }
    settings = {
        f"a/{SETTINGS}": {"parameters": {"extra": {"versions": {"latest": 1}}}},
        f"twin/{SETTINGS}": {"name": "a"},
        f"other/{SETTINGS}": FOREIGN,
    }
    served = ["a/2/model.onnx", "other/model.onnx", "x/1/model.onnx/model.onnx"]
    catalogue = write(root, dict.fromkeys([*reasons, *served]) | settings)
    catalogue.scan()
    found = dict(notice.split(" is not served, as ") for notice in catalogue.notices)
    assert len(catalogue.notices) == len(reasons)
    for file, words in reasons.items():
        assert words in found[str(root / file)]


def test_settings_that_name_our_runtime_beat_another_backend(root):
    catalogue = write(root, {"a/config.pbtxt": b'backend: "python"', "a/1/m.onnx": 0})
    assert "backend 'python'" in catalogue.scan()["a"][0].problem
    write(root, {f"a/{SETTINGS}": {"implementation": RUNTIME}})
    assert catalogue.scan()["a"][0].problem is None


def test_links_load_nothing_twice(root):
    catalogue = write(root, ["a/1/model.onnx", "b/model.onnx"])
    (root / "alias").symlink_to("a")
    (root / "other").symlink_to("b")
    (root / "a/loop").symlink_to("..")
    assert versions(catalogue) == {"a": ["1"], "b": [None]}


def test_a_version_s_settings_override_the_model_s(root):
    catalogue = write(
        root,
        {
            f"a/{SETTINGS}": {"parameters": {"extra": {"threads": 1, "timeout": 5}}},
            f"a/2/{SETTINGS}": {"parameters": {"extra": {"timeout": 9}}},
            "a/1/model.onnx": 0,
            "a/2/model.onnx": 0,
        },
    )
    extras = [entry.settings().parameters.extra for entry in catalogue.scan()["a"]]
    assert extras == [{"threads": 1, "timeout": 9}, {"threads": 1, "timeout": 5}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_settings_as_people_save_them(root, encoding):
    text = '{\r\n"name": "é",\r\n"parameters": {"version": 1.10}}\r\n'
    catalogue = write(root, {SETTINGS: text.encode(encoding), "model.onnx": 0})
    assert versions(catalogue) == {"é": ["1.10"]}


@pytest.mark.parametrize(
    ("text", "line"),
    [(b'{\n"name": "a",\n}', 3), (b'{\n"parameters": []}', 2), (codecs.BOM_UTF8, 1)],
)
def test_malformed_settings_name_file_and_line(root, text, line):
    (entry,) = write(root, {f"a/{SETTINGS}": text}).scan()["a"]
    with pytest.raises(LoadError, match=f"a/{SETTINGS}, line {line}"):
        entry.settings()


@given(with_one_value_changed(FULL) | with_bytes_changed(json.dumps(FULL).encode()))
def test_no_settings_file_makes_a_model_vanish(tmp_path_factory, content):
    root = tmp_path_factory.mktemp("root")
    ((entry,),) = write(root, {SETTINGS: content, "model.onnx": 0}).scan().values()
    assert isinstance(entry.fingerprint, int)
    try:
        assert entry.settings().name == entry.name
    except LoadError as error:
        assert SETTINGS in str(error)


def test_kserve_s_variables_name_one_model_and_leak_no_uri(root, monkeypatch):
    monkeypatch.setenv("MLSERVER_MODEL_NAME", "service")
    monkeypatch.setenv("MLSERVER_MODEL_URI", str(root))
    catalogue = write(root, {f"a/{SETTINGS}": {"name": "own"}, "a/model.onnx": 0})
    (entry,) = catalogue.scan()["service"]
    assert entry.settings().parameters.uri == str(root / "a")
    write(root, ["b/model.onnx"])
    assert set(catalogue.scan()) == {"service", "b"}


@pytest.mark.parametrize(
    "ordered",
    [
        ["1", "2", "10"],
        ["v0.1.0", "v0.9.0", "v0.10.0-rc1", "v0.10.0", "v9", "v10"],
        ["2025-12-31", "2026-05-01", "2026-5-2"],
    ],
)
def test_versions_are_ordered_naturally(ordered):
    assert sorted(ordered[1:] + ordered[:1], key=version_key) == ordered


@given(
    st.lists(st.integers(0, 200), min_size=1), st.lists(st.integers(0, 200), min_size=1)
)
def test_dotted_versions_are_ordered_as_their_numbers(a, b):
    first, second = (version_key(".".join(map(str, parts))) for parts in (a, b))
    assert (first < second) == (a < b)
