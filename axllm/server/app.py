"""The routes of all protocols, put together behind the API key."""

import hmac
import os
from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.errors import AxllmError
from axllm.inputs.pictures import Picture
from axllm.server import ollama, ollama_models, openai, openai_embeddings, page, responses
from axllm.server.answers import outcome_of
from axllm.server.bodies import BodyBudget
from axllm.server.connections import Connections
from axllm.server.errors import ApiError, error_response, json_response
from axllm.server.metrics import Metrics, show_metrics
from axllm.server.models import Models
from axllm.server.service import Service


def create_app(
    models: Models,
    defaults: dict[str, Any],
    system: str | None,
    api_key: str | None,
    max_queue: int,
    pictures: Sequence[Picture] = (),
) -> Starlette:
    guarded = [
        *openai.ROUTES,
        *openai_embeddings.ROUTES,
        *responses.ROUTES,
        *ollama.ROUTES,
        *ollama_models.ROUTES,
        Route("/metrics", show_metrics),
    ]
    routes = [*(_behind_key(route, api_key) for route in guarded), Route("/health", _health), *page.ROUTES]
    handled = (ApiError, AxllmError, HTTPException, ClientDisconnect, Exception)
    budget = Middleware(BodyBudget, with_pictures=models.take_pictures)
    app = Starlette(routes=routes, middleware=[budget], exception_handlers=dict.fromkeys(handled, _error))
    app.state.service = Service(models, defaults, system, pictures, max_queue)
    app.state.connections = Connections(models.parallel + max_queue)
    app.state.metrics = Metrics(app.state.service.traffic, app.state.connections)
    return app


def _behind_key(route: Route, api_key: str | None) -> Route:
    if not api_key:
        return route

    async def check(request: Request) -> Response:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), os.fsencode(api_key)):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        return await route.endpoint(request)

    return Route(route.path, check, methods=list(route.methods or ()))


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    problem = ApiError(400, "The client left.") if isinstance(error, ClientDisconnect) else ApiError.of(error)
    outcome_of(request.scope).error = problem
    return error_response(request.scope["path"], problem)


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})
