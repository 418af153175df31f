"""Keys of model-settings.json that MLServer itself would pass over."""

import json

import pytest
from mlserver import ModelSettings

from mlserver_onnx_openvino import OpenVINOModel
from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.measure.target import find_model
from mlserver_onnx_openvino.model_store.failures import LoadFailure
from tests.support import graphs

OURS = {"name": "m", "implementation": "mlserver_onnx_openvino.OpenVINOModel"}


def save(folder, values):
    graphs.save(folder, graphs.adder(1))
    path = folder / "model-settings.json"
    path.write_text(json.dumps(OURS | values))
    return path


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        ({"paramters": {"uri": "other.onnx"}}, "parameters"),
        ({"pipeline": {"type": "none"}}, "parameters.extra.pipeline"),
        ({"parameters": {"pipeline": {}}}, "parameters.extra.pipeline"),
        ({"parameters": {"extras": {}}}, "parameters.extra"),
        ({"parameters": {"max_batch_size": 4}}, "max_batch_size"),
        ({"URI": "other.onnx"}, "parameters.uri"),
        ({"parameters.uri": "other.onnx"}, "parameters.uri"),
        ({"pooling": "cls"}, "parameters.extra.pipeline.pooling"),
    ],
)
def test_a_misplaced_key_is_a_load_error(tmp_path, capsys, values, meant):
    save(tmp_path, values)
    assert main(["check", str(tmp_path)]) == 1
    assert f"would be ignored. Did you mean {meant!r}?" in capsys.readouterr().err


async def test_mlservers_own_repository_gets_the_same_error(tmp_path):
    settings = ModelSettings.parse_file(str(save(tmp_path, {"paramters": {}})))
    with pytest.raises(LoadFailure, match="Did you mean 'parameters'"):
        await OpenVINOModel(settings).load()


def test_notes_are_left_alone(tmp_path):
    save(tmp_path, {"$schema": "", "description": "", "parameters": {"comment": ""}})
    assert find_model(tmp_path).name == "m"
