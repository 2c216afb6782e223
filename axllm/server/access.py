"""Who may use the server: the API key, and which hosts and web pages get in.

Any page in a browser can send requests to loopback and the local network. It then names itself in `Origin`, or, if it
has pointed its own domain at our address, in `Host`. A server without a key has only these two headers to keep it out.
"""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from axllm.base.errors import InputError
from axllm.server.answers import ApiError, error_response, outcome_of

ANY = "*"
_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(:\d+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://(?P<host>{_HOST.pattern})")
_LOCAL_DOMAINS = ("local", "lan", "home.arpa", "internal", "localdomain")  # nobody can register a name in them


def behind_key(route: Route, api_key: str | None) -> Route:
    if not api_key:
        return route

    async def check(request: Request) -> Response:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), os.fsencode(api_key)):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        response: Response = await route.endpoint(request)
        return response

    return Route(route.path, check, methods=list(route.methods or ()))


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
                await error_response(scope["path"], refusal)(scope, receive, send)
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
