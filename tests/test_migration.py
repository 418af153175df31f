"""The recipe in the manual, on a folder such as `mlserver-openvino` leaves behind."""

import gzip
import re
import subprocess
import sys

import pytest

from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import graphs
from tests.support.graphs import floats
from tests.support.server import PROJECT

PAGE = (PROJECT / "docs/migration.md").read_text()
RECIPE = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
MODULE = re.search(r'"type": "(\w+)\.Transforms"', PAGE)[1]
# The pickles refer to this module by its name.
OWN_MODULE = "class Double:\n    def transform(self, x):\n        return 2 * x\n"
SAVE = """
import joblib, pickle, pipeline
joblib.dump(pipeline.Double(), "first.joblib")
open("plain", "wb").write(pickle.dumps(pipeline.Double()))
"""
# A function's code as Python 3.7 took it, with too few arguments for any later one.
TOO_OLD = b"ctypes\nCodeType\n(I0\nI0\nI0\nI0\nI0\ntR."


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pipeline.py").write_text(OWN_MODULE)
    subprocess.run([sys.executable, "-B", "-c", SAVE], cwd=tmp_path, check=True)
    packed = gzip.compress((tmp_path / "plain").read_bytes())
    (tmp_path / "second.cloudpickle.gz").write_bytes(packed)
    (tmp_path / "old.cloudpickle").write_bytes(TOO_OLD)
    return tmp_path


def follow_recipe(folder, *files):
    steps = ", ".join(f"(0, read({file!r}))" for file in files)
    code = RECIPE.replace('(0, read("pipeline.cloudpickle"))', steps)
    (folder / f"{MODULE}.py").write_text(code)
    return {"type": f"{MODULE}.Transforms"}


async def test_the_folder_s_own_module_and_all_its_pickles_work(load_here, folder):
    pipeline = follow_recipe(folder, "first.joblib", "second.cloudpickle.gz")
    model = await load_here(graphs.adder(1, ["n"]), folder, pipeline=pipeline)
    assert (await model(x=floats(1, 2)))["y"].tolist() == [5, 9]
    assert "pipeline" not in sys.modules


async def test_a_pickle_from_an_older_python_says_what_to_do(load_here, folder):
    with pytest.raises(LoadError, match=r"old\.cloudpickle.*same Python and libraries"):
        await load_here(
            graphs.adder(1), folder, pipeline=follow_recipe(folder, "old.cloudpickle")
        )
