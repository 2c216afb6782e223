"""What keeps clients in bounds: the API key, which hosts and web pages get in, and limits on bodies and connections.

Any page in a browser can send requests to loopback and the local network. It then names itself in `Origin`, or, if it
has pointed its own domain at our address, in `Host`. A server without a key has only these two headers to keep it out.
"""

import asyncio
import hmac
import ipaddress
import logging
import os
import re
import socket
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

import h11
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from axllm.base.errors import InputError
from axllm.base.files import parse_json
from axllm.base.tensors import return_free_memory
from axllm.server import metrics
from axllm.server.answers import ApiError, error_response, outcome_of

ANY = "*"
_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(:\d+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://(?P<host>{_HOST.pattern})")
_LOCAL_DOMAINS = ("local", "lan", "home.arpa", "internal", "localdomain")  # nobody can register a name in them

MAX_TEXT = 2 << 20  # of a body, all that is not a picture; parsed JSON can take 25 times its size
MAX_WITH_MEDIA = 32 << 20  # with pictures or a recording
# The bodies of all unanswered requests together
MAX_TEXT_IN_FLIGHT, MAX_MEDIA_IN_FLIGHT = 32 << 20, 128 << 20
SMALL_BODY = 16 << 10  # such as a plain chat's. It never waits for larger ones, and is never refused for them.
MAX_SILENCE = 20.0  # seconds without a byte, so that a camera that drops off the network gives its share back
MIN_SPEED = 8 << 10  # bytes a second, on average, so that a trickle cannot keep its share either
_BURST = 8 << 20  # when the bodies in flight have fallen by this much, their memory goes back to the system

SPARE_CONNECTIONS = 256  # beyond those whose requests are running or queued
HEADERS_TIMEOUT = 10.0  # seconds for all of a request's headers, however they trickle in
READER_TIMEOUT = 30.0  # seconds in which a client takes none of its answer; meanwhile it holds its place

_BASE64 = re.compile(rb'(?<=[",])[\w+/=\\-]{64,}')  # a whole JSON string, or the end of a data URL

_parser = ThreadPoolExecutor(1, "axllm-parse")  # one large body at a time, since parsing makes copies

log = logging.getLogger(__name__)


def behind_key(route: Route, api_key: str | None) -> Route:
    if not api_key:
        return route

    async def check(request: Request) -> Response:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(key.encode("latin-1"), os.fsencode(api_key)) for key in keys):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        response: Response = await route.endpoint(request)
        return response

    return type(route)(route.path, check, methods=list(route.methods or ()))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _own_names() -> set[str]:
    """What this machine is called on itself, on its network, and in its containers."""
    full = socket.gethostname().lower()
    short = full.partition(".")[0]
    return {"localhost", "host.docker.internal", full, short, *(f"{short}.{domain}" for domain in _LOCAL_DOMAINS)}


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return match["name"].removesuffix(".") if match else None


def _checked_host(given: str) -> str:
    if not (name := ANY if given == ANY else _host_name(given)):
        raise InputError(f"--allow-host takes a name such as board.local, or '*'. It got {given!r}.")
    return name


def _checked_origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise InputError(f"--allow-origin takes an address such as http://localhost:3000, or '*'. It got {given!r}.")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class Access:
    """A server without a key checks both headers. One with a key checks those that have a list."""

    def __init__(self, own_host: str, hosts: Sequence[str], origins: Sequence[str], has_key: bool) -> None:
        self._hosts = {own_host.lower(), *_own_names(), *map(_checked_host, hosts)}
        self._origins = set(map(_checked_origin, origins))
        self._checks_host = (not has_key or bool(hosts)) and ANY not in self._hosts
        self._checks_origin = (not has_key or bool(origins)) and ANY not in self._origins

    def protect(self, app: ASGIApp) -> ASGIApp:
        if self._origins:
            app = CORSMiddleware(app, list(self._origins), ["GET", "POST"], [ANY], expose_headers=["Retry-After"])

        async def check(scope: Scope, receive: Receive, send: Send) -> None:
            if refusal := self._refusal(Headers(scope=scope)):
                outcome_of(scope).error = refusal
                await error_response(scope, refusal)(scope, receive, send)
            else:
                await app(scope, receive, send)

        return check

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if self._checks_host and host is not None and not self._allows_host(host):
            message = f"The host {host!r} is not allowed. Start the server with --allow-host to allow it."
            return ApiError(403, message, "host_not_allowed")
        if self._checks_origin and origin is not None and not self._allows_origin(origin, host or ""):
            message = f"The origin {origin!r} is not allowed. Start the server with --allow-origin to allow it."
            return ApiError(403, message, "origin_not_allowed")
        return None

    def _allows_host(self, host: str) -> bool:
        name = _host_name(host)
        return name is not None and (name in self._hosts or _is_address(name) or name.endswith(".localhost"))

    def _allows_origin(self, origin: str, host: str) -> bool:
        match = _ORIGIN.fullmatch(origin)
        is_own_page = match is not None and match["host"] == host.lower()
        return is_own_page or origin in self._origins


class BodyBudget:
    """Middleware that counts a body from its first byte to the end of its answer, since its media live as long."""

    def __init__(self, app: ASGIApp, with_media: bool) -> None:
        self._app, self._in_flight, self._peak = app, 0, 0
        self._limit = MAX_MEDIA_IN_FLIGHT if with_media else MAX_TEXT_IN_FLIGHT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_counted() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            if self._in_flight + size > self._limit and received + size > SMALL_BODY:
                limit = f"{self._limit >> 20} MiB of requests in progress"
                raise ApiError(429, f"The server is at its limit of {limit}. Try again shortly.", "queue_full")
            received += size
            self._in_flight += size
            self._peak = max(self._peak, self._in_flight)
            return message

        try:
            await self._app(scope, receive_counted, send)
        finally:
            self._in_flight -= received
            if self._peak - self._in_flight > _BURST:
                self._peak = self._in_flight
                asyncio.get_running_loop().call_later(1, return_free_memory)  # by then the bodies have been freed


async def read_json(request: Request, with_pictures: bool) -> Any:
    data = bytearray()
    async for part in body_parts(request, MAX_WITH_MEDIA if with_pictures else MAX_TEXT):
        data += part
    return _parse(data) if len(data) <= SMALL_BODY else await asyncio.wrap_future(_parser.submit(_parse, data))


def _too_large(what: str, limit: int) -> ApiError:
    return ApiError(413, f"{what} is larger than the limit of {limit >> 20} MiB.", "request_too_large")


async def body_parts(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large("The request", limit)
    size, parts = 0, request.stream()
    began = monotonic()

    def patience() -> float:
        behind = monotonic() - began - size / MIN_SPEED
        return MAX_SILENCE - max(0.0, behind)

    try:
        while part := await asyncio.wait_for(anext(parts), patience()):  # the last part is empty
            size += len(part)
            if size > limit:
                raise _too_large("The request", limit)
            yield part
    except asyncio.TimeoutError as error:
        raise ApiError(408, "The body stopped arriving, or came too slowly.", "request_timeout") from error


def _parse(data: bytearray) -> Any:
    if len(data) > MAX_TEXT:
        in_pictures = sum(match.end() - match.start() for match in _BASE64.finditer(data))
        if len(data) - in_pictures > MAX_TEXT:
            raise _too_large("The request's text", MAX_TEXT)
    try:
        return parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from error


class Connections:
    """The open connections. uvicorn alone waits for ever for a request's headers, or for a reader."""

    def __init__(self, max_requests: int) -> None:
        self.open: set[Connection] = set()
        metrics.CONNECTIONS.set_function(lambda: len(self.open))
        self._limit = max_requests + SPARE_CONNECTIONS
        if hasattr(os, "sysconf") and (max_files := os.sysconf("SC_OPEN_MAX")) > 0:
            self._limit = min(self._limit, max_files // 2)

    def add(self, newcomer: "Connection") -> None:
        """At the cap, the client that has kept us waiting longest makes room. So /health still gets in."""
        self.open.add(newcomer)
        if len(self.open) > self._limit:
            waiting = (connection for connection in self.open if connection.waits_for_client)
            self.drop(min(waiting, key=lambda connection: connection.last_progress), "too_many_connections")

    def drop_stalled(self) -> None:
        now = monotonic()
        for connection in list(self.open):
            if reason := connection.why_stalled(now):
                self.drop(connection, reason)

    def drop_for_shutdown(self) -> None:
        for connection in list(self.open):
            if connection.waits_for_client:
                self.drop(connection, "shutting_down")

    def drop(self, connection: "Connection", reason: str) -> None:
        self.open.discard(connection)
        connection.transport.abort()  # close() would wait until the client has read everything
        _report_dropped(connection, reason)


def _report_dropped(connection: "Connection", reason: str) -> None:
    metrics.DROPPED.labels(reason).inc()
    client = connection.client[0] if connection.client else None
    log.warning("Dropped a connection", extra={"fields": {"client": client, "reason": reason}})


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 connection, which also knows what it waits for. `cycle` is its latest request."""

    def __init__(self, registry: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._registry = registry
        self.last_progress = monotonic()
        self._unsent = 0  # bytes, when we last looked

    @property
    def waits_for_client(self) -> bool:
        """For headers, for a body, or for the client to read. Otherwise the client waits for us."""
        return self._between_requests or self.cycle.more_body or self.transport.get_write_buffer_size() > 0

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def why_stalled(self, now: float) -> str | None:
        """Called a few times a second. A body that stalls is not judged here, since it can be answered with 408."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent < before or (self._unsent and not before):  # it has read some, or has just fallen behind
            self.last_progress = now
        waited = now - self.last_progress
        if self._unsent:
            return "reader_timeout" if waited > READER_TIMEOUT else None
        return "headers_timeout" if self._between_requests and waited > HEADERS_TIMEOUT else None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._registry.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._registry.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self._between_requests and self.cycle.more_body:
            self.last_progress = monotonic()

    def resume_writing(self) -> None:
        self.last_progress = monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self.last_progress = monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """For bytes that are not HTTP. In the middle of a body, uvicorn would answer the request twice, and raise."""
        _report_dropped(self, "invalid_http")
        if self.cycle is not None:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()
