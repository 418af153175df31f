"""Turns typed replies into the tensors that V2's callers get."""

from collections.abc import Iterable

import numpy as np

from ...core.messages import InferResult
from ...core.tensors import Array, Tensors
from ...generation.outputs import GenerationOutput
from ...tasks.speech.transcript import Transcripts


def output_tensors(result: InferResult) -> Tensors:
    """The result's outputs, as its model's signature describes them."""
    match result.reply:
        case GenerationOutput() as output:
            deltas = output.all_deltas()
            return {
                "text_output": _texts(delta.text for delta in deltas),
                "finish_reason": _texts(delta.finish_reason or "" for delta in deltas),
            }
        case Transcripts(files):
            return {"text_output": _texts(transcript.text for transcript in files)}
    return result.outputs


def _texts(texts: Iterable[str]) -> Array:
    return np.array([text.encode() for text in texts], object)
