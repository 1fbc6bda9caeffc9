"""What the endpoint answers until there is an engine: the page, and 503 with the reason. Nothing here imports JAX."""

from fastapi import FastAPI, Request, Response

from engine.api.errors import error_response
from engine.api.guard import protect
from engine.api.page import page_routes
from engine.api.page.state import starting_state, starting_trouble
from engine.config.settings import EndpointSettings, HostSettings
from engine.errors import StageError


def starting_app(settings: HostSettings, endpoint: EndpointSettings) -> FastAPI:
    app = FastAPI(openapi_url=None)
    name = endpoint.served_model_name or settings.model
    protect(app, endpoint)
    app.include_router(page_routes(lambda: starting_state(settings, name)))

    @app.api_route("/{path:path}", methods=["GET", "HEAD", "POST"])
    async def unavailable(request: Request) -> Response:
        return error_response(request.scope["path"], StageError(starting_trouble(settings)))

    return app
