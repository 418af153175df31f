"""gRPC's `ModelInferRequest` and `ModelInferResponse`, as serialised bytes."""

import functools
from collections.abc import Sequence
from typing import Any

from np_gzip_core.streams import Buffer

from ..codec import INLINE_BYTES
from ..interface import ModelInterface
from . import grpc as v2_grpc
from .codec import V2Codec
from .layouts import LayoutCache, RequestLayout, read_layout
from .request import MAX_CACHED_HEADER_BYTES, given_id
from .response import V2Response


class GrpcCodec(V2Codec[bytes]):
    """Call `open` before `decode`."""

    def open(self, message: Buffer) -> tuple[str, str]:
        """Reads the request's id, and returns the model's name and version."""
        head, header_id, self._raws = v2_grpc.split_request(message)
        # A large message of typed contents is parsed in full later, in a thread.
        self._head = head
        self.is_small = len(head) <= INLINE_BYTES
        self._parsed = None
        if self._raws and len(head) <= MAX_CACHED_HEADER_BYTES:
            name, version, parameter_id = _known_address(bytes(head))
        elif self.is_small:
            self._parsed = v2_grpc.parse(head)
            name, version, parameter_id = _address(self._parsed)
        else:
            name, version, parameter_id = _address(
                v2_grpc.parse(v2_grpc.envelope(head))
            )
        self.id = header_id or parameter_id or self.id
        return name, version

    def _read(self, model: ModelInterface) -> tuple[RequestLayout, Sequence[Any]]:
        layouts = LayoutCache.of(model)
        raws = self._raws
        self._reply_raw = True
        key = (len(raws), bytes(self._head)) if raws else None
        if key and (layout := layouts.get(key)):
            return layout, raws
        request = self._parsed or v2_grpc.parse(self._head)
        self._reply_raw = bool(raws or request.raw_input_contents)
        layout, values = read_layout(model, v2_grpc.to_v2(request, raws), raw=False)
        if key:
            layouts.put(key, layout)
        return layout, values

    def _write(self, response: V2Response) -> bytes:
        return v2_grpc.write_response(response, self._reply_raw)


def _address(request: Any) -> tuple[str, str, str | None]:
    """The model's name and version, and any id that is still in the message."""
    parameters = v2_grpc.read_parameters(request.parameters)
    request_id = given_id({"id": request.id, "parameters": parameters})
    return request.model_name, request.model_version, request_id


@functools.lru_cache(256)
def _known_address(head: bytes) -> tuple[str, str, str | None]:
    return _address(v2_grpc.parse(head))
