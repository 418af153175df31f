import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.graph.external_data import WeightsFile, keep_only


@given(st.lists(st.tuples(st.integers(1, 9000), st.booleans()), min_size=1, max_size=8))
def test_a_file_shrinks_to_the_tensors_that_are_kept(tensors):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights")
        kept = {}
        for number, (size, is_kept) in enumerate(tensors):
            data = (bytes(range(number, 200)) * 50)[:size]
            place = WeightsFile(path).append([data])
            if is_kept:
                kept[place] = data
        moved = keep_only(path, kept)
        assert {
            old: b"".join(new.chunks(path.parent)) for old, new in moved.items()
        } == kept
        assert path.stat().st_size <= sum(len(data) + 4095 for data in kept.values())
