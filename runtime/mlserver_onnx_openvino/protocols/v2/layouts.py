"""Checks the header of a V2 request against a model, and remembers the result.

A client's requests usually differ only in their values. So, much as a database keeps
prepared statements, we keep the layouts of recent requests. A header that comes again
is not parsed or checked again.
"""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import cachetools

from ...config.model_info import ModelInfo
from ...core.parameters import flag, refuse_unknown
from ..interface import ModelInterface
from .json_tensors import Frame
from .request import MAX_CACHED_HEADER_BYTES, RequestHeader, read_header
from .response import RequestedOutput, read_requested_outputs

_MAX_LAYOUTS = 256
# A key has the form of a message, and the message's bytes without the values.
LayoutKey = tuple[Hashable, bytes]


@dataclass(frozen=True, slots=True)
class RequestLayout:
    """A request's checked header, and what follows from it for one model."""

    header: RequestHeader
    raw: bool
    outputs: list[RequestedOutput]


class LayoutCache:
    """The recent layouts of one model. Any thread may use it."""

    def __init__(self) -> None:
        # Reading a FIFO cache does not change it, so only writers need the lock.
        self._layouts = cachetools.FIFOCache[LayoutKey, RequestLayout](_MAX_LAYOUTS)
        self._lock = threading.Lock()
        # The route's action, the frame and the layout of the last JSON body that had
        # one input. Comparing with this is quicker than a look-up.
        self.last_frame: tuple[str, Frame, RequestLayout] | None = None

    @classmethod
    def of(cls, model: ModelInterface) -> "LayoutCache":
        cache: LayoutCache | None = model.caches.get(cls)
        if cache is None:
            cache = cls()
            model.caches[cls] = cache
        return cache

    def get(self, key: LayoutKey) -> RequestLayout | None:
        if len(key[1]) > MAX_CACHED_HEADER_BYTES:
            return None
        try:
            return self._layouts[key]
        except KeyError:
            return None

    def put(self, key: LayoutKey, layout: RequestLayout) -> None:
        # A pipeline could change a nested parameter, and later requests would see that.
        types = map(type, layout.header.parameters.values())
        if {dict, list}.isdisjoint(types) and len(key[1]) <= MAX_CACHED_HEADER_BYTES:
            with self._lock:
                self._layouts[key] = layout


def read_layout(
    model: ModelInterface, message: Mapping[str, Any], raw: bool, is_flat: bool = False
) -> tuple[RequestLayout, list[Any]]:
    """Returns a V2 message's layout, and the values of each of its inputs."""
    header = read_header(message, model.content_types)
    raw = (
        raw
        or flag(header.parameters, "raw")
        or model.info.is_for_graph(tensor.name for tensor in header.inputs)
    )
    if header.parameters and not model.takes_any_parameter:
        _refuse_unknown_parameters(model.info, header, raw, is_flat)
    outputs = read_requested_outputs(
        header, model.info, raw, model.content_types, model.name
    )
    values = [entry.get("data") for entry in message["inputs"]]
    return RequestLayout(header, raw, outputs), values


def _refuse_unknown_parameters(
    info: ModelInfo, header: RequestHeader, raw: bool, is_flat: bool
) -> None:
    """A plain graph reads no parameters, so it accepts any, except in a flat body.

    In a flat body, a misspelt input looks like a parameter. If a required input is
    missing, the request gets the error that lists the inputs instead.
    """
    known = info.parameters_for(raw)
    signature = info.signature_for(raw)
    has_all_inputs = signature.input_names <= {tensor.name for tensor in header.inputs}
    if known is not None and (known or is_flat) and has_all_inputs:
        inputs = [spec.name for spec in signature.all_inputs]
        refuse_unknown(header.parameters, known, inputs)
