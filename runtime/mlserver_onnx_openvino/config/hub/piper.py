"""A Piper voice: the `.onnx.json` beside its graph, and that graph's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from ...core.errors import LoadError
from ...core.tensors import Signature, Tensors, listed
from .folder import HubFile, find, parse

SUFFIX = ".onnx.json"
_INPUTS = frozenset({"input", "input_lengths", "scales"})
# Only a model with several speakers has this input.
_SPEAKER = "sid"


class _Audio(HubFile):
    sample_rate: int = Field(ge=8000, le=96000)


class _Espeak(HubFile):
    voice: str = ""


class _Inference(HubFile):
    """The defaults are Piper's."""

    noise_scale: NonNegativeFloat = 0.667
    length_scale: PositiveFloat = 1
    noise_w: NonNegativeFloat = 0.8


class Voice(HubFile):
    audio: _Audio
    espeak: _Espeak = _Espeak()
    inference: _Inference = _Inference()
    phoneme_type: str = "espeak"
    phoneme_id_map: dict[str, list[NonNegativeInt]]
    # The phonemes of each of these count as one.
    vowel_clusters: tuple[tuple[str, ...], ...] = ()
    num_speakers: NonNegativeInt = 1
    speaker_id_map: dict[str, NonNegativeInt] = Field({})
    default_speaker_id: NonNegativeInt = 0


def is_voice(input_names: frozenset[str] | set[str]) -> bool:
    return input_names - {_SPEAKER} == _INPUTS


def voice_files(folders: Sequence[Path]) -> list[Path]:
    files = (path for folder in folders for path in sorted(folder.glob(f"*{SUFFIX}")))
    return [path for path in files if not path.name.startswith(".")]


def read_voice(folders: Sequence[Path], graph_name: str) -> Voice:
    """The file has the graph's name. A graph that was renamed takes the only one."""
    path = find(folders, f"{graph_name}.json")
    others = voice_files(folders)
    # Another graph's file is no match, even if it is the only one.
    if not path and len(others) == 1 and not others[0].with_suffix("").exists():
        (path,) = others
    if not path:
        seen = f", and not {listed(p.name for p in others)}" if others else ""
        raise LoadError(f"a Piper voice needs {graph_name}.json beside its graph{seen}")
    return parse(Voice, path)


def voice_inputs(
    graph: Signature, ids: Sequence[int], scales: Sequence[float], speaker: int
) -> Tensors:
    """`scales` are those of the noise, of the length, and of the durations' noise."""
    inputs: Tensors = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(scales, np.float32),
    }
    if _SPEAKER in graph.input_names:
        inputs[_SPEAKER] = np.array([speaker], np.int64)
    return inputs
