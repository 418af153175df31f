"""Chooses which outputs a reply holds and in what form, for any transport."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from np_gzip_core.format import pack
from np_gzip_core.streams import Buffer, to_base64
from np_gzip_core.tensors import datatype_of, to_bytes

from ...config.model_info import ModelInfo
from ...config.triton.model_config import DeclaredTensor
from ...core.errors import InvalidRequest
from ...core.parameters import flag
from ...core.tensors import Array, Labels, Tensors
from ..interface import ContentTypes
from .request import BASE64, NP_GZIP, RequestHeader


@dataclass(slots=True)
class RequestedOutput:
    """One output as it was asked for."""

    name: str
    source: str
    content_type: str | None
    binary: bool
    classes: int | None
    labels: Labels
    # What a config.pbtxt says of it.
    declared: DeclaredTensor | None


@dataclass(slots=True)
class Output:
    name: str
    array: Array
    content_type: str | None
    binary: bool

    def header(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "name": self.name,
            "datatype": datatype_of(self.array),
            "shape": self.array.shape,
        }
        if self.content_type:
            entry["parameters"] = {"content_type": self.content_type}
        return entry

    def as_bytes(self) -> Buffer:
        return (
            pack(self.array) if self.content_type == NP_GZIP else to_bytes(self.array)
        )

    def as_chunks(self) -> list[str]:
        """Returns a single chunk, as clients read only the first."""
        return [to_base64(pack(self.array))]


@dataclass(slots=True)
class V2Response:
    model: str
    version: str | None
    id: str
    outputs: list[Output]

    def header(self) -> dict[str, Any]:
        if not self.version:
            return {"model_name": self.model, "id": self.id}
        return {"model_name": self.model, "model_version": self.version, "id": self.id}


def read_requested_outputs(
    request: RequestHeader,
    info: ModelInfo,
    raw: bool,
    defaults: ContentTypes,
    model: str,
) -> list[RequestedOutput]:
    signature = info.signature_for(raw)
    labels = info.labels_for(raw)
    declared = info.declared_outputs(raw)
    all_binary = flag(request.parameters, "binary_data_output")
    request_type = request.parameters.get("content_type")
    asked_for: Sequence[tuple[str, Mapping[str, Any]]] = request.outputs or [
        (spec.name, {}) for spec in signature.outputs
    ]
    requested: dict[str, RequestedOutput] = {}
    for name, parameters in asked_for:
        source = signature.output_named(name, model)
        if name in requested:
            raise InvalidRequest(f"output {name!r}: it is asked for twice")
        content_type = parameters.get("content_type")
        if not content_type:
            inherited = request_type or defaults.outputs.get(source, defaults.model)
            content_type = NP_GZIP if inherited == NP_GZIP else None
        classes = parameters.get("classification")
        if classes is not None and (type(classes) is not int or classes < 0):
            raise InvalidRequest(
                f"output {name!r}: expected a number of classes, got {classes!r:.40}"
            )
        binary = flag(parameters, "binary_data", all_binary)
        requested[name] = RequestedOutput(
            name,
            source,
            content_type,
            binary,
            classes,
            labels.get(source, ()),
            declared.get(source),
        )
    return list(requested.values())


def select_outputs(requested: list[RequestedOutput], tensors: Tensors) -> list[Output]:
    outputs = []
    for request in requested:
        array = tensors[request.source]
        content_type = request.content_type
        if request.classes:
            array = _classify(request, array)
        if content_type == BASE64:
            array = _as_base64(request.name, array)
        outputs.append(Output(request.name, array, content_type, request.binary))
    return outputs


def _as_base64(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        raise InvalidRequest(
            f"output {name!r}: base64 needs BYTES, not {datatype_of(array)}"
        )
    encoded = (to_base64(element).encode() for element in array.flat)
    return np.fromiter(encoded, object, array.size).reshape(array.shape)


def _classify(request: RequestedOutput, scores: Array) -> Array:
    """Triton's classification extension: `value:index[:label]`, highest first."""
    if scores.dtype.kind not in "fiu":
        raise InvalidRequest(
            f"output {request.name!r}: classification needs numbers, "
            f"not {datatype_of(scores)}"
        )
    declared = request.declared
    if declared and declared.is_unbatched:
        scores = scores.ravel()
    rows = scores.reshape(
        (len(scores), scores[:1].size) if scores.ndim > 1 else (1, -1)
    )
    # Labels that no config.pbtxt declares are used only if their number matches the
    # classes.
    is_declared = bool(declared and declared.labels)
    labels = (
        request.labels if is_declared or len(request.labels) == rows.shape[1] else ()
    )
    descending = -rows if rows.dtype.kind == "f" else ~rows
    best = np.argsort(descending, axis=1, kind="stable")[:, : request.classes]
    number = "{:.6f}" if rows.dtype.kind == "f" else "{}"
    classes = np.empty(best.shape, object)
    for (row, rank), index in np.ndenumerate(best):
        parts = [
            number.format(rows[row, index].item()),
            str(index),
            *filter(None, labels[int(index) : int(index) + 1]),
        ]
        classes[row, rank] = ":".join(parts).encode()
    return classes if scores.ndim > 1 else classes[0]
