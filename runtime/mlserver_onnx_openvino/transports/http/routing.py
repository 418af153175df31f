"""What the routes that we add to MLServer's application share."""

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import Match, Route
from starlette.types import Scope

MODEL_PATHS = (
    "/v2/models/{model_name}",
    "/v2/models/{model_name}/versions/{model_version}",
)


class YieldingRoute(Route):
    """A route that gives way to a model's custom handler for the same request."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        result = super().matches(scope)
        if result[0] is not Match.NONE and any(
            isinstance(route, APIRoute) and route.matches(scope)[0] is Match.FULL
            for route in scope["app"].routes
        ):
            return Match.NONE, {}
        return result


def model_of(request: Request) -> tuple[str, str | None]:
    return request.path_params["model_name"], request.path_params.get("model_version")
