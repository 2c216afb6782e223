"""The routes of all protocols, put together behind the API key, and the chat page."""

from pathlib import Path

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.errors import AxllmError
from axllm.base.pictures import MAX_FILE_BYTES, open_picture
from axllm.server import anthropic, audio, classify, ollama, openai, responses
from axllm.server.answers import ApiError, error_response, json_response, outcome_of
from axllm.server.guards import BodyBudget, behind_key, body_parts
from axllm.server.metrics import REGISTRY
from axllm.server.service import Service

# Of two routes with one path, the first that matches answers.
PROTOCOLS = [anthropic.PROTOCOL, anthropic.MODELS, openai.PROTOCOL, responses.PROTOCOL, audio.PROTOCOL, ollama.PROTOCOL]

# Not from `mimetypes`, whose answers vary by system: a browser runs a module only if its type is right.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir() if path.suffix in _MEDIA_TYPES}
_PICTURE_SIDE = 1280  # as in static/pictures.js
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to turn a string into HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old files with new ones
}


def create_app(service: Service, api_key: str | None) -> Starlette:
    guarded = [route for protocol in PROTOCOLS for route in protocol.routes]
    guarded += [classify.ROUTE, Route("/metrics", _metrics)]
    if service.models.take_pictures:
        guarded.append(Route("/picture", _picture, methods=["POST"]))
    routes = [behind_key(route, api_key) for route in guarded]
    routes += [Route("/health", _health), Route("/", _file), Route("/static/{name}", _file)]
    handled = (ApiError, AxllmError, HTTPException, ClientDisconnect, Exception)
    budget = Middleware(BodyBudget, with_media=service.models.take_pictures or service.models.take_speech)
    app = Starlette(routes=routes, middleware=[budget], exception_handlers=dict.fromkeys(handled, _error))
    app.state.service = service
    return app


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    problem = ApiError(400, "The client left.") if isinstance(error, ClientDisconnect) else ApiError.of(error)
    outcome_of(request.scope).error = problem
    return error_response(request.scope, problem)


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _metrics(request: Request) -> Response:
    return Response(generate_latest(REGISTRY), media_type="text/plain; version=0.0.4")


async def _picture(request: Request) -> Response:
    """For the chat page, since most browsers cannot read HEIC."""
    data = b"".join([part async for part in body_parts(request, MAX_FILE_BYTES)])
    return Response(await run_in_threadpool(_small_png, data), media_type="image/png")


def _small_png(data: bytes) -> bytes:
    picture = open_picture(data)
    side = min(_PICTURE_SIDE, max(picture.size))
    return open_picture(picture.pixels(*picture.size_within(side, side))).file()


async def _file(request: Request) -> Response:
    path = _FILES.get(request.path_params.get("name", "index.html"))
    if path is None:
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
