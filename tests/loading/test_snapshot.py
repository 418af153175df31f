import shutil

import pytest

from mlserver_onnx_openvino.config.files import ModelFiles
from mlserver_onnx_openvino.loading import snapshot

TEXTS = {
    "1/model.onnx": "graph",
    "1/a.py": "a",
    "1_Pooling/b.txt": "b",
    "2/c.onnx": "c",
}
LARGE = {"same.bin": "x" * 100, "changed.bin": "x" * 100}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_BYTES", 50)
    for name, text in (TEXTS | LARGE).items():
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).write_text(text)
    return tmp_path / "m"


def test_a_pipeline_gets_its_files_as_they_were_or_not_at_all(home, tmp_path):
    files = ModelFiles.locate(home / "1", "1")
    taken = snapshot.Snapshot(files, tmp_path)
    (home / "2/c.onnx").write_text("another version")
    assert taken.restore(tmp_path) == files

    shutil.rmtree(home / "1_Pooling")
    for name in ("1/a.py", "changed.bin", "new.txt"):
        (home / name).write_text("other")
    version, top = taken.restore(tmp_path).folders
    found = {str(p.relative_to(top)): p.read_text() for p in top.rglob("*.*")}
    assert version == top / "1"
    assert found == {"1/a.py": "a", "1_Pooling/b.txt": "b", "same.bin": "x" * 100}
