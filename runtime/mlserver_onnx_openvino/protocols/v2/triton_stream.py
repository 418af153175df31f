"""Triton's `ModelStreamInferResponse`: an error's text, or else a usual response."""

from google.protobuf import any_pb2

from np_gzip_core.streams import Buffer

from ...core.errors import RequestError
from ...core.messages import InferResult
from ..interface import ModelInterface
from . import grpc as v2_grpc
from .grpc_codec import GrpcCodec
from .grpc_messages import pb


class StreamCodec(GrpcCodec):
    # Whether the last reply that was encoded is the request's last.
    is_final = True

    def encode(self, model: ModelInterface, result: InferResult) -> bytes:
        self.is_final = result.generation is None or result.generation.is_last
        return wrap(super().encode(model, result), self.is_final)


def is_from_triton(message: Buffer) -> bool:
    """Triton's clients send only raw contents. MLServer's set `contents` even then."""
    head, _, raws = v2_grpc.split_request(message)
    request = v2_grpc.parse(head)
    has_contents = any(tensor.HasField("contents") for tensor in request.inputs)
    return not has_contents and bool(raws or request.raw_input_contents)


def wrap(response: bytes, is_final: bool, error: str = "") -> bytes:
    """`response` is a serialised `ModelInferResponse`."""
    flag_message = pb.ModelInferResponse()
    flag_message.parameters["triton_final_response"].bool_param = is_final
    # `Any` has the same two fields on the wire, and takes the second as plain bytes.
    wrapper = any_pb2.Any(
        type_url=error, value=response + flag_message.SerializeToString()
    )
    return bytes(wrapper.SerializeToString())


def wrap_error(request_id: str, error: RequestError) -> bytes:
    """Wraps an error. Triton's Python client passes on only the text, so that has the
    id too.
    """
    response = pb.ModelInferResponse(id=request_id).SerializeToString()
    return wrap(response, True, f"[request id: {request_id}] {error.as_text()}")
