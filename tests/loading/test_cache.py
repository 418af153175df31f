"""A model is verified once, and its entry is used only while all is as it was."""

import asyncio
import os
import shutil
import zipfile

import numpy as np
import onnx
import pytest

from mlserver_onnx_openvino.cli.check.findings import check_model
from mlserver_onnx_openvino.cli.measure import choices
from mlserver_onnx_openvino.cli.measure.target import find_model
from mlserver_onnx_openvino.cli.measure.timing import Speed, Stopwatch
from mlserver_onnx_openvino.config.server_settings import read_server_settings
from mlserver_onnx_openvino.core import child
from mlserver_onnx_openvino.generation.export.verification import verifier
from mlserver_onnx_openvino.loading import cache_key
from mlserver_onnx_openvino.loading.cache import VerificationCache
from tests.conftest import in_this_process
from tests.support import generators, graphs
from tests.support.graphs import chain, node

ROW = np.ones((1, 20_000), np.float32)


def save(folder, amount, **options):
    """Its weights are large enough to be kept apart from the graph."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights").unlink(missing_ok=True)
    model = chain([node("Add", "x w", "y")], ["n", ROW.size], w=ROW[0] * amount)
    onnx.save(model, folder / "model.onnx", **options)
    return folder


def save_apart(folder, amount):
    return save(folder, amount, save_as_external_data=True, location="weights")


class Loads:
    """Loads through a cache, and counts the verifications."""

    def __init__(self, load, folder):
        self._load, self.folder, self.verified = load, folder, 0
        self.max_bytes, self.meanwhile = 1 << 30, lambda: None

    def run_child(self, *arguments):
        self.verified += 1
        self.meanwhile()
        return in_this_process(*arguments)

    async def amount(self, folder, **extra):
        model = await self._load(None, folder, **extra)
        return (await model(x=ROW))["y"][0, -1] - 1

    def entries(self):
        return sorted(self.folder.glob("*.verified"))


@pytest.fixture
def loads(load_here, tmp_path, monkeypatch):
    loads = Loads(load_here, tmp_path / "cache")
    monkeypatch.setattr(child, "run_child", loads.run_child)
    monkeypatch.setattr(
        VerificationCache,
        "configured",
        lambda **how: VerificationCache(loads.folder, loads.max_bytes, **how),
    )
    return loads


async def test_a_copy_elsewhere_is_not_verified_again(loads, tmp_path):
    assert await loads.amount(save(tmp_path / "a", 1)) == 1
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert await loads.amount(tmp_path / "b", timeout=5, max_batch_size=8) == 1
    assert loads.verified == 1
    assert [
        path.stat().st_mode & 0o77 for path in (loads.folder, *loads.entries())
    ] == [0, 0]


@pytest.mark.parametrize("write", [save, save_apart])
async def test_other_weights_of_the_same_size_and_date_have_their_own_entry(
    loads, tmp_path, write
):
    for amount in (1, 2, 1, 2):
        for path in write(tmp_path / "m", amount).iterdir():
            os.utime(path, (0, 0))
        assert await loads.amount(tmp_path / "m") == amount
    assert loads.verified == 2


async def test_all_that_could_change_the_verdict_is_in_the_key(
    loads, tmp_path, monkeypatch
):
    folder = save(tmp_path / "m", 1)
    (folder / "config.json").write_text("{}")

    def patched(target, name, value):
        monkeypatch.setattr(target, name, value)
        cache_key.environment.cache_clear()

    changes = [
        lambda: None,
        lambda: (folder / "config.json").write_text('{"model_type": "other"}'),
        lambda: (folder / "tokenizer_config.json").write_text("{}"),
        lambda: patched(cache_key, "cpu_flags", lambda: ["sse"]),
        lambda: patched(cache_key.importlib.metadata, "version", lambda _: "0"),
        lambda: patched(os, "environ", {**os.environ, "ONEDNN_VERBOSE": "0"}),
        lambda: patched(cache_key, "__file__", graphs.__file__),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert await loads.amount(folder) == 1
        assert loads.verified == count
    for extra in ({"threads": 1}, {"verify": False}, {"pipeline": {"type": "none"}}):
        before = loads.verified
        await loads.amount(folder, **extra)
        assert loads.verified == before + 1
    cache_key.environment.cache_clear()


def flip_a_weight(entry, _):
    data = bytearray(entry.read_bytes())
    data[data.rindex(ROW[0, :4].tobytes()) + 2] ^= 0x40
    entry.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_weight,
    "cut short": lambda entry, _: os.truncate(entry, entry.stat().st_size // 2),
    "empty": lambda entry, _: os.truncate(entry, 0),
    "another model's": lambda entry, other: shutil.copy(other, entry),
    "open to anyone": lambda entry, _: entry.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_bad_entry_is_replaced(loads, tmp_path, damage, caplog):
    await loads.amount(save(tmp_path / "other", 2))
    (other,) = loads.entries()
    await loads.amount(folder := save(tmp_path / "m", 1))
    (entry,) = set(loads.entries()) - {other}
    DAMAGE[damage](entry, other)
    assert [await loads.amount(folder) for _ in range(2)] == [1, 1]
    assert loads.verified == 3 and f"{entry} is not used" in caplog.text


async def test_another_users_entry_is_not_read(loads, tmp_path, monkeypatch):
    await loads.amount(folder := save(tmp_path / "m", 1))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert await loads.amount(folder) == 1 and loads.verified == 2


@pytest.mark.parametrize("write", [save, save_apart])
async def test_files_that_change_during_a_verification_leave_no_entry(
    loads, tmp_path, write
):
    loads.meanwhile = lambda: write(tmp_path / "m", 2)
    assert await loads.amount(write(tmp_path / "m", 1)) == 2
    assert not loads.entries()


async def test_the_entries_used_longest_ago_make_room(loads, tmp_path):
    a, b, c = (save(tmp_path / name, n) for n, name in enumerate("abc"))
    await loads.amount(a)
    (loads.folder / "notes.txt").write_bytes(bytes(1 << 20))
    loads.max_bytes = int(2.5 * loads.entries()[0].stat().st_size)
    for folder in (b, a, c, a):
        await loads.amount(folder)
    assert loads.verified == 3 and len(loads.entries()) == 2
    loads.max_bytes = 1000
    assert await loads.amount(b) == 1 and loads.verified == 4
    assert (loads.folder / "notes.txt").exists()


async def test_loads_at_the_same_time_share_it(loads, tmp_path):
    folder = save(tmp_path / "m", 1)
    assert await asyncio.gather(*(loads.amount(folder) for _ in range(3))) == [1] * 3
    assert list(loads.folder.iterdir()) == loads.entries() and len(loads.entries()) == 1


async def test_a_folder_that_cannot_be_made_only_turns_it_off(loads, tmp_path):
    loads.folder.write_text("")
    assert [await loads.amount(save(tmp_path / "m", 1)) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HOME": "/h"}, "/h/.cache/mlserver-onnx-openvino"),
        ({"XDG_CACHE_HOME": "/x"}, "/x/mlserver-onnx-openvino"),
        ({"HOME": "/h", "MLSERVER_OPENVINO_CACHE_DIR": "~/Mine"}, "/h/Mine"),
        ({"MLSERVER_OPENVINO_CACHE_DIR": ""}, ""),
    ],
)
def test_the_folder(monkeypatch, variables, expected):
    for name in ("MLSERVER_OPENVINO_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert read_server_settings().cache_dir == expected


async def test_check_fills_it(loads, tmp_path, monkeypatch):
    async def time(*_):
        return Speed(1, 1, 1)

    monkeypatch.setattr(Stopwatch, "time", time)
    monkeypatch.setattr(choices, "has_precision", lambda _: False)
    graphs.save_settings(folder := save_apart(tmp_path / "m", 3), {"threads": 1})
    for _ in range(2):
        await check_model(find_model(folder), {}, print)
    assert await loads.amount(folder, threads=1) == 3 and loads.verified == 2


def rewrite(entry, change):
    """`change` takes the entry's members by name, as anyone in its group could."""
    with zipfile.ZipFile(entry) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(entry, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


async def test_an_entry_that_its_group_may_write_is_used_but_is_only_data(
    loads, tmp_path
):
    folder = save(tmp_path / "m", 1)
    marker = tmp_path / "marker"
    (folder / "evil.py").write_text(f"open({str(marker)!r}, 'w').close()")
    await loads.amount(folder)
    (entry,) = loads.entries()
    entry.chmod(0o660)
    assert await loads.amount(folder) == 1 and loads.verified == 1

    def with_a_pickle(members):
        members["verdict"] = b"cos\nmkdir\n(V%b\ntR." % bytes(marker)

    def with_a_path(members):
        members[str(marker)] = b""
        members["verdict"] = members["verdict"].replace(b"cpu.onnx", bytes(marker))

    def with_a_pipeline(members):
        task = b'["task", {"TaskSpec": [["name", "evil.Pipeline"]]}]'
        members["verdict"] = members["verdict"].replace(b'["task", null]', task)

    for count, change in enumerate([with_a_pickle, with_a_path, with_a_pipeline], 2):
        rewrite(entry, change)
        assert await loads.amount(folder) == 1
        assert not marker.exists() and loads.verified == count


async def test_a_generator_comes_back_as_it_was_verified(
    loads, load_here, tmp_path, monkeypatch
):
    monkeypatch.setattr(verifier, "is_machine_busy", lambda _: False)
    folder = generators.save_encoder_decoder(tmp_path / "m")
    models = [await load_here(None, folder) for _ in range(2)]
    first, second = (model.backend.source.spec().verification for model in models)
    assert loads.verified == 1 and first.generation.layout == second.generation.layout
    assert await models[1].generate("a", max_tokens=5) == generators.expected(
        "a", 5, True
    )
