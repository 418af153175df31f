"""The watchdog ends a process for a run. Our own preprocessing is none."""

import pytest

from mlserver_onnx_openvino.core.runs import active_runs
from mlserver_onnx_openvino.generation.text.input_processor import InputProcessor
from mlserver_onnx_openvino.tasks.token_classification import TokenClassification
from tests.support import generators, hub
from tests.support.hub import texts


@pytest.mark.parametrize(
    ("save", "owner", "method"),
    [
        (generators.save_decoder_only, InputProcessor, "_tokenise"),
        (hub.save_tagger, TokenClassification, "read"),
    ],
)
async def test_tokenising_is_no_run(
    load_here, tmp_path, monkeypatch, save, owner, method
):
    model = await load_here(None, save(tmp_path / "m"))
    original = getattr(owner, method)
    seen = []

    def observe(*arguments):
        seen.append(active_runs.all())
        return original(*arguments)

    monkeypatch.setattr(owner, method, observe)
    await model.result({"text_input": texts("a " * 600)})
    assert seen == [[]]
