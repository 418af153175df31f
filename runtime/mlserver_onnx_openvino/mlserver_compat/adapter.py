"""Our models as MLServer's `MLModel`, in this process or in one of its workers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from mlserver import MLModel, ModelSettings
from mlserver.errors import MLServerError
from mlserver.parallel.model import ParallelModel
from mlserver.types import (
    InferenceRequest,
    InferenceResponse,
    MetadataModelResponse,
    MetadataTensor,
    Parameters,
)

from ..backends.base import Backend
from ..config.model_info import ModelKind
from ..config.settings import ModelOptions
from ..core.errors import Abandoned, InvalidRequest, LoadError
from ..core.logs import request_id
from ..core.tensors import TensorSpec
from ..protocols.interface import ContentTypes, ModelInterface
from ..protocols.v2.request import check_content_type
from ..serving.admission import Permit
from ..serving.ensemble import FindHandle
from ..serving.handle import ModelHandle
from ..transports.steps import delay_refusal, report_failure, respond, respond_in_parts
from .object_codec import ObjectCodec


class ServedModel(MLModel):
    """Connects MLServer's own callers to a `ModelHandle`: Kafka, gRPC streams and
    subclasses.

    Our REST and gRPC routes take the handle from here, and skip `predict`.
    """

    # Both are set while the model is loaded.
    backend: Backend | None = None
    handle: ModelHandle | None = None
    # This finds the server's other models. It is set before the load, in the main
    # process.
    find_handle: FindHandle | None = None
    _is_loaded = False
    _loading: asyncio.Task[Backend] | None = None

    @property
    def ready(self) -> bool:
        """MLServer sets this after a load. It is false again during a restart."""
        return self._is_loaded and not (self.backend and self.backend.problem())

    @ready.setter
    def ready(self, is_loaded: bool) -> None:
        self._is_loaded = is_loaded

    @property
    def is_ensemble(self) -> bool:
        return bool(self.backend and self.backend.info.kind is ModelKind.ENSEMBLE)

    async def open_backend(self, load: Coroutine[Any, Any, Backend]) -> None:
        """Run a load in such a way that `cancel_load` and `unload` can end it."""
        task = asyncio.create_task(load)
        self._loading = task
        try:
            self.backend = await task
        except asyncio.CancelledError:
            if task.done() and not (task.cancelled() or task.exception()):
                await task.result().close()
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise LoadError("the load was cancelled") from None
        finally:
            self._loading = None

    def cancel_load(self) -> bool:
        return bool(self._loading and self._loading.cancel())

    async def unload(self) -> bool:
        self.cancel_load()
        handle = self.handle
        backend = self.backend
        self.handle = None
        self.backend = None
        self._is_loaded = False
        if handle:
            await handle.close()
        if backend:
            await backend.close()
        return True

    def make_handle(self, options: ModelOptions) -> None:
        assert self.backend
        types = replace(content_types(self.settings), columns=options.columns)
        interface = ModelInterface(
            self.name, self.version, self.backend.info, types, has_own_predict(self)
        )
        self.handle = ModelHandle(interface, self.backend, options)

    def _handle(self) -> ModelHandle:
        if self.handle is None:
            raise MLServerError(f"model {self.name!r} is not loaded", 503)
        return self.handle

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        handle = self._handle()
        codec = ObjectCodec(payload)
        async with _admitted(handle, codec.id) as permit:
            return await respond(handle, codec, permit)

    async def predict_stream(
        self, payloads: AsyncIterator[InferenceRequest]
    ) -> AsyncIterator[InferenceResponse]:
        async for payload in payloads:
            if has_own_predict(self) or self._handle().kind is not ModelKind.GENERATOR:
                yield await self.predict(payload)
                continue
            handle = self._handle()
            codec = ObjectCodec(payload)
            async with (
                _admitted(handle, codec.id) as permit,
                contextlib.aclosing(respond_in_parts(handle, codec, permit)) as parts,
            ):
                async for part in parts:
                    yield part

    async def metadata(self, raw: bool = False) -> MetadataModelResponse:
        handle = self._handle()
        settings = self.settings
        info = handle.interface.info
        types = handle.interface.content_types
        task = info.task
        signature = info.graph_signature if raw else info.listed_signature
        parameters: dict[str, Any] = {"content_type": types.model}
        if not self.is_ensemble:
            parameters |= asdict(handle.placement)
        if info.task_problem:
            parameters["task_error"] = info.task_problem
        elif task:
            parameters["task"] = task.name
            parameters["max_length"] = task.max_length
            parameters["tool_format"] = task.tool_format
        return MetadataModelResponse(
            name=self.name,
            platform=settings.platform
            or ("ensemble" if self.is_ensemble else "onnx_onnxv1"),
            versions=[self.version] if self.version else [],
            inputs=_tensors(signature.inputs, types.inputs)
            + _tensors(signature.optional_inputs, types.inputs, optional=True),
            outputs=_tensors(signature.outputs, types.outputs),
            parameters=Parameters(
                **{k: v for k, v in parameters.items() if v is not None}
            ),
        )


@contextlib.asynccontextmanager
async def _admitted(handle: ModelHandle, identifier: str) -> AsyncIterator[Permit]:
    """Admits the block. A failure in it is reported, and raised as MLServer's error."""
    started = time.monotonic()
    earlier_id = request_id.get()
    request_id.set(identifier)
    try:
        with handle.acquire() as permit:
            yield permit
        return
    except (asyncio.CancelledError, GeneratorExit):
        report_failure(handle, identifier, Abandoned.by_caller(), started)
        raise
    except Exception as fault:
        error = report_failure(handle, identifier, fault, started)
    finally:
        # The caller's task may go on to other requests. A stream may be closed in
        # another context than it began in, where `reset` would fail.
        request_id.set(earlier_id)
    await delay_refusal(handle, error)
    raise MLServerError(str(error), error.status)


def is_ensemble(model: MLModel) -> bool:
    return isinstance(model, ServedModel) and model.is_ensemble


def is_ours(model: MLModel) -> bool:
    """Whether the model is an `OpenVINOModel` or a subclass, here or in workers."""
    inner = model._model if isinstance(model, ParallelModel) else model
    return isinstance(inner, ServedModel)


def has_own_predict(model: MLModel) -> bool:
    """Returns True for other runtimes, and for our subclasses that override `predict`.

    Their requests have to take MLServer's route, which calls that method.
    """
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
    specs: Sequence[TensorSpec],
    content_type_of: Mapping[str, str],
    **common_parameters: Any,
) -> list[MetadataTensor]:
    tensors = []
    for spec in specs:
        shape = [-1] if spec.shape is None else list(spec.shape)
        fields: dict[str, Any] = {"datatype": spec.datatype, "shape": shape}
        own_parameters = (
            {"content_type": content_type_of[spec.name]}
            if spec.name in content_type_of
            else {}
        )
        if parameters := common_parameters | own_parameters:
            fields["parameters"] = Parameters.model_validate(parameters)
        tensors.append(MetadataTensor(name=spec.name, **fields))
    return tensors
