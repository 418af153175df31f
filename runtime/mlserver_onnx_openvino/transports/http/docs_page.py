"""`/docs`, where a browser can try each route. All its files come from this server."""

from importlib.resources import files
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route

from .routing import YieldingRoute

_SWAGGER = Path(str(files("fastapi_offline"))) / "static"
_OURS = Path(__file__).with_name("docs")
_FILES = {
    "/docs": _OURS / "index.html",
    "/docs/start.js": _OURS / "start.js",
    "/docs/swagger-ui-bundle.js": _SWAGGER / "swagger-ui-bundle.js",
    "/docs/swagger-ui.css": _SWAGGER / "swagger-ui.css",
}
_POLICY = "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'"


def docs_routes() -> list[Route]:
    return [
        YieldingRoute("/", _to_docs),
        *(YieldingRoute(path, _file) for path in _FILES),
    ]


async def _to_docs(_: Request) -> Response:
    # A relative address also holds behind a proxy that adds a prefix.
    return RedirectResponse("docs")


async def _file(request: Request) -> Response:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return FileResponse(_FILES[path], headers={"content-security-policy": _POLICY})
