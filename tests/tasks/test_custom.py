import sys

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import LoadError, RequestError
from tests.support import graphs

SCALE = """
from mlserver_onnx_openvino import Pipeline
from factor import FACTOR

class Scale(Pipeline):
    def preprocess(self, inputs, parameters):
        return {"x": inputs["x"] * FACTOR}
"""
X = np.ones((1, 1), np.float32)


async def scaled(load, folder, factor):
    folder.mkdir(exist_ok=True)
    (folder / "pipeline.py").write_text(SCALE)
    (folder / "factor.py").write_text(f"FACTOR = {factor}")
    return await load(graphs.adder(0), folder, pipeline={"type": "pipeline.Scale"})


async def test_modules_of_one_name_do_not_collide(load, tmp_path):
    two = await scaled(load, tmp_path / "a", 2)
    three = await scaled(load, tmp_path / "b", 3)
    assert (await two(x=X), await three(x=X)) == ({"y": 2}, {"y": 3})


async def test_a_result_that_does_not_fit_the_graph_is_the_server_s_fault(
    load, tmp_path
):
    served = await scaled(load, tmp_path, "[1.0]")
    with pytest.raises(RequestError, match="preprocess does not fit") as caught:
        await served(x=X)
    assert caught.value.status == 500


async def test_a_broken_module_is_a_load_error_with_its_place(load, tmp_path):
    with pytest.raises(LoadError, match=r"ZeroDivisionError.*factor\.py:1"):
        await scaled(load, tmp_path, "1 / 0")


async def test_a_missing_library_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    support = "mlserver_onnx_openvino.tasks.support"
    monkeypatch.delitem(sys.modules, f"{support}.images", raising=False)
    monkeypatch.delattr(f"{support}.images", raising=False)
    with pytest.raises(LoadError, match=r"pip install '.\[image\]'"):
        await load(graphs.adder(0), pipeline={"type": "image_classification"})
