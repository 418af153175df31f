"""`OpenVINOModel` called directly, as MLServer's Kafka server does."""

import numpy as np
import onnx
import pytest
from mlserver import ModelSettings
from mlserver.codecs import NumpyCodec
from mlserver.errors import MLServerError
from mlserver.types import InferenceRequest, RequestOutput

from mlserver_np_gzip import NumpyGzipCodec
from mlserver_onnx_openvino import OpenVINOModel
from tests.support import graphs

GOOD = graphs.adder(1).SerializeToString()
X = np.ones((1, 256), np.float32)


def make(uri, extra=None, parameters=None, **settings):
    parameters = {"uri": str(uri), "extra": extra or {}, **(parameters or {})}
    return OpenVINOModel(
        ModelSettings(
            name="m", implementation=OpenVINOModel, parameters=parameters, **settings
        )
    )


async def predict(model, **fields):
    assert await model.load()
    try:
        inputs = [NumpyCodec.encode_input("x", X)]
        inputs[0].parameters = None
        response = await model.predict(InferenceRequest(inputs=inputs, **fields))
        return response, await model.metadata()
    finally:
        await model.unload()


async def test_external_data_and_a_file_of_any_name(tmp_path):
    onnx.save(graphs.heavy(256, 2), tmp_path / "net.onnx", save_as_external_data=True)
    response, metadata = await predict(make(tmp_path))
    assert response.outputs[0].data.root == [3] * 256
    assert metadata.inputs[0].shape == [-1, 256]
    assert metadata.parameters.model_dump(exclude_none=True) == {
        "provider": "OpenVINOExecutionProvider",
        "device": "CPU",
        "precision": "f32",
        "openvino_nodes": 2,
        "total_nodes": 2,
    }


async def test_a_uri_with_version_folders_serves_the_one_that_is_allowed(tmp_path):
    for version in (1, 9, 10):
        graphs.save(tmp_path / str(version), graphs.adder(version))
    (tmp_path / "config.pbtxt").write_text(
        "version_policy { specific { versions: [1, 9] } }"
    )
    response, _ = await predict(make(tmp_path, {"verify": False}))
    assert response.outputs[0].data[0] == 10


async def test_settings_of_mlserver_onnx(tmp_path):
    extra = {
        "providers": ["CPUExecutionProvider"],
        "provider_options": [{}],
        "session_options": {"graph_optimization_level": 99, "intra_op_num_threads": 1},
        "session_config_entries": {"session.disable_prepacking": "1"},
        "run_options": {"log_severity_level": 3},
    }
    model = make(f"file://{graphs.save(tmp_path, graphs.adder(1))}", extra)
    response, metadata = await predict(model, outputs=[RequestOutput(name="predict")])
    assert (response.outputs[0].name, response.outputs[0].data[0]) == ("predict", 2)
    assert metadata.parameters.provider == "CPUExecutionProvider"


async def test_a_tensor_s_content_type_beats_the_model_s(tmp_path):
    graphs.save(tmp_path, graphs.adder(1))
    plain = {
        "name": "x",
        "datatype": "FP32",
        "shape": [],
        "parameters": {"content_type": "np"},
    }
    model = make(
        tmp_path,
        {"device": "cpu", "timeout": None},
        {"content_type": "np_gzip"},
        inputs=[plain],
    )
    response, _ = await predict(model)
    assert (NumpyGzipCodec.decode_output(response.outputs[0]) == 2).all()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no .onnx file"),
        ({"model.onnx": b""}, "is empty"),
        ({"model.onnx": GOOD[:40]}, "corrupt, cut short or not an ONNX model"),
        ({"model.onnx": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"a.onnx": GOOD, "b.onnx": GOOD}, "several models"),
        ({"model.xml": b"<net/>", "model.bin": b"0"}, "OpenVINO IR"),
        ({"1/notes.txt": b""}, "holds only the versions"),
    ],
)
async def test_faulty_files_are_named(tmp_path, files, message):
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with pytest.raises(MLServerError, match=f"cannot load model 'm': .*{message}"):
        await make(tmp_path).load()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"treads": 2}, "Did you mean 'threads'"),
        ({"threads": 0}, "parameters.extra.threads"),
        ({"precision": "int4"}, "'f32', 'bf16' or 'f16'"),
        ({"device": "junk"}, "parameters.extra.device"),
        ({"device": "npu.7"}, "device NPU.7 is not on this machine"),
        ({"versions": {"latest": 0}}, "versions.latest"),
        ({"provider_options": {"num_streams": 1}}, "not allowed"),
        ({"provider_options": {"device_type": "AUTO"}}, "device"),
        (
            {"provider_options": {"load_config": {"CPU": {"NUM_STREAMS": 1}}}},
            "not allowed",
        ),
        ({"session_options": {"intra_threads": 1}}, "intra_op_num_threads"),
    ],
)
async def test_faulty_settings_are_named(tmp_path, extra, message):
    graphs.save(tmp_path, graphs.adder(1))
    with pytest.raises(MLServerError, match=message):
        await make(tmp_path, extra).load()


async def test_the_response_cache_is_refused_by_name(tmp_path):
    with pytest.raises(MLServerError, match="remove cache_enabled"):
        await make(tmp_path, cache_enabled=True).load()
