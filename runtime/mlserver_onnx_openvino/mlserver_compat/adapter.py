"""What our models show to MLServer, whether they run in this process or in workers."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mlserver import MLModel, ModelSettings
from mlserver.errors import MLServerError
from mlserver.types import (
    InferenceRequest,
    InferenceResponse,
    MetadataModelResponse,
    MetadataTensor,
    Parameters,
)

from ..core.errors import InvalidRequest, LoadError, RequestError
from ..core.messages import Backend, ModelInfo
from ..core.settings import ModelOptions, parse_options
from ..core.tensors import TensorSpec
from ..protocols import v2_objects as objects
from ..protocols.v2_request import ContentTypes, check_content_type, given_id
from ..protocols.v2_response import V2Response
from ..serving.admission import Permit
from ..transports.endpoint import Endpoint
from ..transports.exchange import Exchange


class ServedModel(MLModel):
    # Set while the model is loaded.
    backend: Backend | None = None
    endpoint: Endpoint | None = None

    def options(self) -> ModelOptions:
        parameters = self.settings.parameters
        return parse_options(ModelOptions, parameters.extra if parameters else None)

    def open_endpoint(self) -> Endpoint:
        if self.backend is None:
            raise MLServerError(f"model {self.name!r} is not loaded", 503)
        self.endpoint = self.endpoint or Endpoint(
            self.name,
            self.version,
            self.backend,
            self.options(),
            content_types(self.settings),
        )
        return self.endpoint

    async def close_endpoint(self) -> None:
        endpoint, self.endpoint, self.backend = self.endpoint, None, None
        if endpoint:
            await endpoint.retire()

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        try:
            return await self.open_endpoint().answer(_ObjectExchange(payload))
        except RequestError as error:
            raise MLServerError(str(error), error.status) from None

    async def predict_stream(
        self, payloads: AsyncIterator[InferenceRequest]
    ) -> AsyncIterator[InferenceResponse]:
        async for payload in payloads:
            yield await self.predict(payload)

    async def metadata(self, raw: bool = False) -> MetadataModelResponse:
        endpoint, settings = self.open_endpoint(), self.settings
        signature = endpoint.info.signature_for(raw)
        chosen = content_types(settings)
        facts = {"content_type": chosen.model, **asdict(endpoint.placement)}
        return MetadataModelResponse(
            name=self.name,
            platform=settings.platform or "onnx_onnxv1",
            versions=[self.version] if self.version else [],
            inputs=_tensors(signature.inputs, chosen.inputs),
            outputs=_tensors(signature.outputs, chosen.outputs),
            parameters=Parameters(**{k: v for k, v in facts.items() if v is not None}),
        )


def has_own_predict(model: MLModel) -> bool:
    """A subclass's `predict` expects MLServer's objects, and so its route."""
    return type(model).predict is not ServedModel.predict


def content_types(settings: ModelSettings) -> ContentTypes:
    def of(holder: Any) -> Any:
        content_type = getattr(holder.parameters, "content_type", None)
        try:
            check_content_type(content_type)
        except InvalidRequest as error:
            raise LoadError(f"settings: {error}") from None
        return content_type

    return ContentTypes(
        of(settings),
        {tensor.name: of(tensor) for tensor in settings.inputs if of(tensor)},
        {tensor.name: of(tensor) for tensor in settings.outputs if of(tensor)},
    )


def _tensors(
    specs: Sequence[TensorSpec], chosen: Mapping[str, str]
) -> list[MetadataTensor]:
    tensors = []
    for spec in specs:
        shape = [-1] if spec.shape is None else list(spec.shape)
        fields: dict[str, Any] = {"datatype": spec.datatype, "shape": shape}
        if spec.name in chosen:
            fields["parameters"] = Parameters(content_type=chosen[spec.name])
        tensors.append(MetadataTensor(name=spec.name, **fields))
    return tensors


class _ObjectExchange(Exchange[InferenceResponse]):
    def __init__(self, request: InferenceRequest) -> None:
        parameters = dict(request.parameters or {})
        headers = parameters.get("headers") or {}
        super().__init__(
            given_id({"id": request.id, "parameters": parameters})
            or headers.get("x-request-id")
        )
        self._request = request

    async def receive(self, ticket: Permit) -> bool:
        return False

    def read(self, model: ModelInfo, inline: bool) -> Mapping[str, Any]:
        return objects.to_v2(self._request)

    def write(self, reply: V2Response) -> InferenceResponse:
        return objects.write_reply(reply)
