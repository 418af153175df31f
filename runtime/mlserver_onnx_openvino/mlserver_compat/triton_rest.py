"""The REST routes that Triton has and MLServer lacks, or answers differently."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from mlserver.errors import MLServerError
from mlserver.handlers import DataPlane, ModelRepositoryHandlers
from mlserver.types import RepositoryIndexRequest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..core.errors import InvalidRequest, RequestError
from ..core.parameters import flag
from ..protocols.json_body import parse_object
from ..protocols.v2.request import parameters_of
from ..serving.metrics import metrics
from ..transports.context import DescribedModels
from ..transports.http.routing import MODEL_PATHS, YieldingRoute, model_of
from ..transports.triton.configuration import describe_config
from ..transports.triton.messages import as_json, refuse_parameters
from ..transports.triton.statistics import describe_statistics


def triton_routes(
    models: DescribedModels, data_plane: DataPlane, repository: ModelRepositoryHandlers
) -> list[Route]:
    async def config(request: Request) -> Response:
        with _as_mlserver_error():
            handle = models.described(*model_of(request))
        return JSONResponse(as_json(describe_config(handle)))

    async def statistics(request: Request) -> Response:
        await metrics().refresh()
        with _as_mlserver_error():
            handles = models.all_described(*model_of(request))
        return JSONResponse(as_json(describe_statistics(handles)))

    async def all_statistics(_: Request) -> Response:
        if "stats" in models.names():  # A model may have that name.
            metadata = await data_plane.model_metadata("stats")
            return JSONResponse(metadata.model_dump(mode="json", exclude_none=True))
        await metrics().refresh()
        return JSONResponse(
            as_json(describe_statistics(models.all_described("", None)))
        )

    async def index(request: Request) -> Response:
        """`tritonclient` sends no body here, which MLServer refuses."""
        with _as_mlserver_error():
            only_ready = flag(parse_object(await request.body() or b"{}"), "ready")
        items = await repository.index(RepositoryIndexRequest(ready=only_ready))
        return JSONResponse(items.model_dump(mode="json", exclude_none=True))

    def control(action: str) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            parameters: Mapping[str, Any] = {}
            # MLServer reads no body here, so its clients may send any.
            with contextlib.suppress(InvalidRequest):
                parameters = parameters_of(parse_object(await request.body()))
            with _as_mlserver_error():
                refuse_parameters(action, parameters)
            is_done = await getattr(repository, action)(model_of(request)[0])
            return Response(status_code=200 if is_done else 400)

        return endpoint

    return [
        Route("/v2/models/stats", all_statistics),
        *(YieldingRoute(f"{path}/config", config) for path in MODEL_PATHS),
        *(YieldingRoute(f"{path}/stats", statistics) for path in MODEL_PATHS),
        Route("/v2/repository/index", index, methods=["POST"]),
        *(
            Route(
                f"/v2/repository/models/{{model_name}}/{a}",
                control(a),
                methods=["POST"],
            )
            for a in ("load", "unload")
        ),
    ]


@contextlib.contextmanager
def _as_mlserver_error() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise MLServerError(str(error), error.status) from None
