"""Reads the user's samples: images, audio, texts, requests or arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...config.files import read_text
from ...config.model_info import ModelInfo
from ...core.errors import InvalidRequest, LoadError, RequestError
from ...core.tensors import Array, TensorSpec, listed
from ...protocols.interface import ContentTypes, ModelInterface
from ...protocols.v2.rest_codec import RestCodec
from ...protocols.v2.tabular import cast_to
from ...tasks.support.media import input_for
from ..measure.samples import SampleRequest

_KINDS = (
    "a folder of images or audio files, a text file, JSON Lines of requests, or an "
    ".npz file"
)
# More would not change the result, and each takes memory and time.
MAX_SAMPLES = 640
# What reading a damaged or encrypted archive raises.
_DAMAGE = (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


def read_samples(
    path: Path, info: ModelInfo, types: ContentTypes
) -> list[SampleRequest]:
    """Reads the samples. Of very many, it takes some from all over the file."""
    try:
        if path.is_dir():
            samples = list(_files(path, info))
        elif zipfile.is_zipfile(path):
            samples = list(_arrays(path, info))
        else:
            samples = list(_lines(path, ModelInterface("", None, info, types)))
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    except RequestError as error:
        raise LoadError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise LoadError(f"{path}: expected {_KINDS} ({error!s:.100})") from None
    if not samples:
        raise LoadError(f"{path} holds no samples: expected {_KINDS}")
    return samples


def _spread(count: int) -> list[int]:
    taken = min(count, MAX_SAMPLES)
    return [number * count // taken for number in range(taken)]


def _files(folder: Path, info: ModelInfo) -> Iterator[SampleRequest]:
    takes_audio = "audio" in info.signature.input_names
    input_name, kind = ("audio", "audio files") if takes_audio else ("image", "images")

    def is_sample(path: Path) -> bool:
        if path.name.startswith(".") or not path.is_file():
            return False
        with path.open("rb") as stream:
            return input_for(stream.read(16)) == input_name

    files = list(filter(is_sample, sorted(folder.rglob("*"))))
    for file in (files[index] for index in _spread(len(files))):
        yield _of_bytes(file.read_bytes(), info, kind, str(file))


def _lines(path: Path, model: ModelInterface) -> Iterator[SampleRequest]:
    text = read_text(path)
    lines = [pair for pair in enumerate(text.split("\n"), 1) if pair[1].strip()]
    are_requests = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or all(
        line.strip().startswith("{") for _, line in lines
    )
    for number, line in (lines[index] for index in _spread(len(lines))):
        if not are_requests:
            yield _of_bytes(
                line.encode(), model.info, "texts", f"{path}, line {number}"
            )
            continue
        # That route takes both its own flat form and V2's.
        codec = RestCodec("generate", None)
        codec.set_body(line.encode(), None)
        try:
            request = codec.decode(model, math.inf, inline=False)
        except RequestError as error:
            raise error.within(f"line {number}") from None
        origin = f"{path}, line {number}"
        yield SampleRequest(request.inputs, request.parameters, request.raw, origin)


def _of_bytes(content: bytes, info: ModelInfo, kind: str, origin: str) -> SampleRequest:
    specs = info.signature.inputs
    if info.task_problem:
        raise InvalidRequest(info.task_problem)
    if [spec.datatype for spec in specs] != ["BYTES"]:
        raise InvalidRequest(
            f"these are {kind}, but the model takes {listed(s.name for s in specs)}. "
            "Give it JSON Lines of requests, or an .npz file"
        )
    shape = [abs(size) for size in specs[0].shape or ()]
    return SampleRequest(
        {specs[0].name: np.full(shape, content, object)}, origin=origin
    )


def _arrays(path: Path, info: ModelInfo) -> Iterator[SampleRequest]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    raw = info.task is not None and not info.signature.input_names <= arrays.keys()
    signature = info.signature_for(raw)
    if len(arrays) == len(signature.inputs) == 1:
        arrays = {signature.inputs[0].name: arrays.popitem()[1]}
    specs = [spec for spec in signature.all_inputs if spec.name in arrays]
    counts = {
        len(arrays[spec.name]) if arrays[spec.name].ndim else -1 for spec in specs
    }
    if not signature.input_names <= arrays.keys() or len(counts) != 1 or -1 in counts:
        raise InvalidRequest(
            f"expected the arrays {listed(sorted(signature.input_names))}, with as "
            f"many samples in each, got {listed(arrays)}"
        )
    for row in _spread(counts.pop()):
        inputs = {spec.name: _one_row(arrays[spec.name], row, spec) for spec in specs}
        yield SampleRequest(inputs, raw=raw, origin=f"{path}, row {row}")


def _one_row(array: Array, row: int, spec: TensorSpec) -> Array:
    """An array with one more axis than the input holds a whole request in each row."""
    is_whole = spec.shape is not None and array.ndim > len(spec.shape)
    part = array[row, ...] if is_whole else array[row : row + 1]
    if part.dtype.kind in "US":
        return (np.char.encode(part) if part.dtype.kind == "U" else part).astype(object)
    return cast_to(spec.name, part.copy(), spec)
