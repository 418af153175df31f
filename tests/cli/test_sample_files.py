import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.cli.optimize.sample_files import MAX_SAMPLES, read_samples
from mlserver_onnx_openvino.config.model_info import ModelInfo, ModelKind
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.tensors import Signature, TensorSpec
from mlserver_onnx_openvino.protocols.interface import ContentTypes
from tests.support import v2
from tests.support.backends import PLACEMENT
from tests.support.graphs import floats
from tests.support.strategies import with_bytes_changed

TEXT = TensorSpec("text_input", "BYTES", (-1,))
PAIR = TensorSpec("x", "FP32", (-1, 2))
REQUESTS = (
    f'{{"x": [1, 2], "priority": 3}}\n\n{json.dumps(v2.plain(x=floats([3, 4])))}\n'
)


def read(path, *specs):
    signature = Signature(specs, specs)
    info = ModelInfo(ModelKind.GRAPH, signature, signature, PLACEMENT, 1)
    return read_samples(path, info, ContentTypes())


def values(path, spec):
    return [sample.inputs[spec.name].tolist() for sample in read(path, spec)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_a_text(tmp_path, encoding):
    (path := tmp_path / "texts").write_bytes("é\u2028a\r\n\r\n{b\r\n".encode(encoding))
    assert values(path, TEXT) == [["é\u2028a".encode()], [b"{b"]]


def test_requests_are_flat_or_v2(tmp_path):
    (path := tmp_path / "requests.jsonl").write_text(REQUESTS)
    assert values(path, PAIR) == [[[1, 2]], [[3, 4]]]
    assert read(path, PAIR)[0].parameters == {"priority": 3}
    path.write_text(REQUESTS + "{")
    with pytest.raises(LoadError, match="line 4: the body is not valid JSON"):
        read(path, PAIR)


def test_only_the_pictures_of_a_folder_are_taken(tmp_path):
    files = {
        "a/1.JPG": b"\xff\xd8a",
        "b": b"\x89PNGb",
        "._b": b"\x89PNG",
        "c.txt": b"c",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert values(tmp_path, TEXT) == [[b"\xff\xd8a"], [b"\x89PNGb"]]


def test_arrays_have_a_row_or_a_whole_request_for_each_sample(tmp_path):
    path, numbers = tmp_path / "arrays.npz", np.arange(8)
    np.savez(path, numbers.reshape(4, 2))
    assert values(path, PAIR)[3] == [[6, 7]]
    assert read(path, PAIR)[0].inputs["x"].dtype == np.float32
    np.savez(path, x=numbers.reshape(2, 2, 2), labels=numbers)
    assert values(path, PAIR)[1] == [[4, 5], [6, 7]]
    with pytest.raises(LoadError, match=r"expected the arrays \['text_input', 'x'\]"):
        read(path, PAIR, TEXT)
    np.savez(path, np.array([print], object))
    with pytest.raises(LoadError, match="allow_pickle"):
        read(path, PAIR)


def test_of_very_many_some_come_from_the_end(tmp_path):
    (path := tmp_path / "texts").write_text("\n".join(map(str, range(10_000))))
    found = [int(text) for (text,) in values(path, TEXT)]
    assert len(set(found)) == MAX_SAMPLES and max(found) > 9900


@given(st.data())
def test_any_damage_gives_samples_or_a_clear_error(tmp_path, data):
    np.savez(path := tmp_path / "arrays.npz", x=np.ones((2, 2)))
    whole = data.draw(st.sampled_from([REQUESTS.encode(), path.read_bytes()]))
    path.write_bytes(data.draw(with_bytes_changed(whole)))
    with contextlib.suppress(LoadError):
        assert read(path, PAIR)
