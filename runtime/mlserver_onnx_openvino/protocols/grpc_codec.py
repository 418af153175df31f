"""gRPC's `ModelInferRequest` and `ModelInferResponse`, as serialised bytes."""

from collections.abc import Mapping
from typing import Any

from np_gzip_core.streams import Buffer

from ..core.messages import ModelInfo
from . import v2_grpc
from .codec import V2Codec
from .v2_request import INLINE_BYTES, given_id
from .v2_response import V2Response


class GrpcCodec(V2Codec[bytes]):
    """Call `open` before `decode`."""

    def open(self, message: Buffer) -> tuple[str, str]:
        """Read only the id, and the model's name and version, which are returned."""
        self._head, self._raws = v2_grpc.split_raw(message)
        # A large message of typed contents is parsed in full later, in a thread.
        self.is_small = len(self._head) <= INLINE_BYTES
        self._request = request = v2_grpc.parse(
            self._head if self.is_small else v2_grpc.envelope(self._head)
        )
        if request.id:
            self.id = request.id
        elif parameters := v2_grpc.read_parameters(request.parameters):
            self.id = given_id({"parameters": parameters}) or self.id
        return request.model_name, request.model_version

    def _read(self, info: ModelInfo) -> Mapping[str, Any]:
        request = self._request if self.is_small else v2_grpc.parse(self._head)
        self._reply_raw = bool(self._raws or request.raw_input_contents)
        return v2_grpc.to_v2(request, self._raws)

    def _write(self, response: V2Response) -> bytes:
        return v2_grpc.write_response(response, self._reply_raw)
