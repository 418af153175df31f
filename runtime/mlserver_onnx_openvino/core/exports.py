"""The files of Optimum's exports that generate text."""

from collections.abc import Sequence
from pathlib import Path

from .errors import LoadError

ENCODER, DECODER = "encoder_model.onnx", "decoder_model.onnx"
CACHED_DECODER = "decoder_with_past_model.onnx"
MERGED_DECODER = "decoder_model_merged.onnx"
_PARTS = (ENCODER, DECODER, CACHED_DECODER, MERGED_DECODER)


class CannotGenerate(LoadError):
    """The message is only the cause. `explained` adds what to do about it."""

    def explained(self) -> LoadError:
        return LoadError(
            f"cannot generate text with this export, as {self}. Export the model with "
            "`optimum-cli export onnx --model NAME --task text-generation-with-past "
            "FOLDER`, or with `--task text2text-generation-with-past` if it has an "
            "encoder"
        )


def export_parts(files: Sequence[Path]) -> tuple[Path, ...]:
    """Those of a folder's ONNX files that make one model together, if any do."""
    by_name = {file.name: file for file in files}
    parts = tuple(by_name[name] for name in _PARTS if name in by_name)
    return parts if len(parts) > 1 and "model.onnx" not in by_name else ()
