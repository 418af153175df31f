"""Adds our routes to MLServer's FastAPI application."""

import functools
from typing import Any

from fastapi import FastAPI
from fastapi.exception_handlers import http_exception_handler
from fastapi.routing import APIRoute
from mlserver import MLServer
from mlserver.errors import MLServerError
from mlserver.handlers import DataPlane, ModelRepositoryHandlers
from mlserver.tracing import get_tracer_provider
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ..core.errors import RequestError
from ..protocols.hugging_face import errors, tei
from ..protocols.openai.base import error_message
from ..serving import spans
from ..transports.context import ServerContext
from ..transports.http.dispatch import DispatchMiddleware
from ..transports.http.docs_page import docs_routes
from ..transports.http.inference import ROUTE, InferenceApp
from ..transports.http.model_names import handle_for, model_entries, model_entry
from ..transports.http.openapi import with_our_routes
from ..transports.http.routes import NAMED_PATH, OPENAI_PREFIXES
from ..transports.http.routing import MODEL_PATHS, YieldingRoute, model_of
from .adapter import ServedModel
from .patching import around
from .registry import ModelRegistry
from .triton_rest import triton_routes


def install_rest_app(
    server: MLServer, context: ServerContext, models: ModelRegistry
) -> DispatchMiddleware:
    """Put our dispatcher in front of the application's own middleware."""
    app = server._rest_server._app
    settings = server._settings
    _add_routes(app, models, server._data_plane, server._model_repository_handlers)

    @around(app, "openapi")
    def openapi(original: Any) -> dict[str, Any]:
        served = [handle.interface for handle in models.handles()]
        return with_our_routes(original(), served, context.api_key is not None)

    # Inference gets MLServer's CORS and tracing. It does its own gzip and metrics.
    inference: ASGIApp = InferenceApp(context, settings.gzip_enabled)
    for kind, arguments, options in app.user_middleware:
        if kind is CORSMiddleware:
            inference = kind(inference, *arguments, **options)
    if settings.tracing_server:
        spans.tracer = get_tracer_provider(settings).get_tracer(
            "mlserver_onnx_openvino"
        )
        inference = OpenTelemetryMiddleware(
            inference,
            default_span_details=lambda scope: (
                f"POST {scope[ROUTE].template}",
                {"http.route": scope[ROUTE].template},
            ),
            tracer_provider=get_tracer_provider(settings),
        )
    # MLServer's `debug` is on by default, and with it FastAPI sends callers tracebacks.
    app.debug &= "debug" in settings.model_fields_set
    stock = app.build_middleware_stack()
    has_cors = settings.cors_settings is not None
    dispatcher = DispatchMiddleware(context, inference, stock, has_cors)
    dispatcher.is_taken = functools.partial(_has_custom_route, app)
    app.middleware_stack = dispatcher
    return dispatcher


def _add_routes(
    app: FastAPI,
    models: ModelRegistry,
    data_plane: DataPlane,
    repository: ModelRepositoryHandlers,
) -> None:
    # The `kserve` SDK reads the bodies of health replies, which MLServer leaves empty.
    async def live(_: Request) -> Response:
        return JSONResponse({"live": await data_plane.live()})

    async def ready(_: Request) -> Response:
        return _readiness(await data_plane.ready())

    async def model_ready(request: Request) -> Response:
        name, version = model_of(request)
        return _readiness(await data_plane.model_ready(name, version), name=name)

    async def raw_metadata(request: Request) -> Response:
        name, version = model_of(request)
        usual = await data_plane.model_metadata(name, version)
        model = models.find(name, version)
        if not isinstance(model, ServedModel):
            raise MLServerError(f"model {name!r} has no metadata:raw", 404)
        metadata = await ServedModel.metadata(model, raw=True)
        metadata.versions = usual.versions
        return JSONResponse(metadata.model_dump(mode="json", exclude_none=True))

    async def openai_models(request: Request) -> Response:
        if (name := request.path_params.get("name")) is None:
            return JSONResponse({"object": "list", "data": model_entries(models)})
        if entry := model_entry(models, name):
            return JSONResponse(entry)
        error = models.why_unavailable(name, None)
        return JSONResponse(error_message(error), error.status)

    async def info(request: Request) -> Response:
        name = request.query_params.get("model")
        try:
            handle = handle_for(models, name, tuple(tei.MODEL_TYPES))
        except RequestError as error:
            return Response(
                errors.error_body(error), error.status, None, "application/json"
            )
        return JSONResponse(tei.describe(handle.interface))

    app.router.routes[:0] = [
        *docs_routes(),
        YieldingRoute("/info", info),
        YieldingRoute("/health", ready),
        *(
            YieldingRoute(f"{prefix}/models{rest}", openai_models)
            for prefix in OPENAI_PREFIXES
            for rest in ("", "/{name:path}")
        ),
        Route("/v2/health/live", live),
        Route("/v2/health/ready", ready),
        *(Route(f"{path}/ready", model_ready) for path in MODEL_PATHS),
        *(Route(f"{path}/metadata:raw", raw_metadata) for path in MODEL_PATHS),
        *triton_routes(models, data_plane, repository),
    ]
    app.add_exception_handler(HTTPException, _no_route)


def _has_custom_route(app: FastAPI, path: str) -> bool:
    """A path with a placeholder for the model stands for those of all names."""
    routes = [route for route in app.routes if isinstance(route, APIRoute)]
    if path.startswith(NAMED_PATH):
        start = NAMED_PATH.partition("{")[0]
        if any(route.path.startswith(start) for route in routes):
            return True
    return any(route.path_regex.match(path) for route in routes)


def _readiness(ready: bool, **fields: str) -> Response:
    return JSONResponse({**fields, "ready": ready}, 200 if ready else 503)


async def _no_route(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        raise error
    if type(error) is not HTTPException:  # Another runtime's handler raised it.
        return await http_exception_handler(request, error)
    message = f"{request.method} {request.scope['path']:.200}: {error.detail}"
    return JSONResponse({"error": message}, error.status_code, error.headers)
