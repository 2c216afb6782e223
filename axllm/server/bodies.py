"""Reading request bodies, within limits that suit camera frames and bound the server's memory."""

import asyncio
import re
from time import monotonic
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from axllm.base.files import parse_json
from axllm.base.tensors import return_free_memory
from axllm.server.protocol import ApiError

MAX_TEXT = 2 << 20  # of a body, all that is not a picture; parsed JSON can take 25 times its size
MAX_WITH_PICTURES = 32 << 20
# The bodies of all unanswered requests together
MAX_TEXT_IN_FLIGHT, MAX_PICTURES_IN_FLIGHT = 32 << 20, 128 << 20
SMALL_BODY = 16 << 10  # such as a plain chat's. It never waits for larger ones, and is never refused for them.
MAX_SILENCE = 20.0  # seconds without a byte, so that a camera that drops off the network gives its share back
MIN_SPEED = 8 << 10  # bytes a second, on average, so that a trickle cannot keep its share either
_BURST = 8 << 20  # when the bodies in flight have fallen by this much, their memory goes back to the system

_BASE64 = re.compile(rb'(?<=[",])[\w+/=\\-]{64,}')  # a whole JSON string, or the end of a data URL


class BodyBudget:
    """Middleware that counts a body from its first byte to the end of its answer, since its pictures live as long."""

    def __init__(self, app: ASGIApp, with_pictures: bool) -> None:
        self._app, self._in_flight, self._peak = app, 0, 0
        self._limit = MAX_PICTURES_IN_FLIGHT if with_pictures else MAX_TEXT_IN_FLIGHT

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


class BodyReader:
    def __init__(self) -> None:
        self._parsing = asyncio.Lock()  # one large body at a time, since parsing makes copies

    async def read(self, request: Request, with_pictures: bool) -> Any:
        data = await _receive(request, MAX_WITH_PICTURES if with_pictures else MAX_TEXT)
        if len(data) <= SMALL_BODY:
            return _parse(data)
        async with self._parsing:
            return await asyncio.to_thread(_parse, data)


def _too_large(what: str, limit: int) -> ApiError:
    return ApiError(413, f"{what} is larger than the limit of {limit >> 20} MiB.", "request_too_large")


async def _receive(request: Request, limit: int) -> bytearray:
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large("The body", limit)
    data, parts = bytearray(), request.stream()
    began = monotonic()

    def patience() -> float:
        behind = monotonic() - began - len(data) / MIN_SPEED
        return MAX_SILENCE - max(0.0, behind)

    try:
        while part := await asyncio.wait_for(anext(parts), patience()):  # the last part is empty
            data += part
            if len(data) > limit:
                raise _too_large("The body", limit)
    except asyncio.TimeoutError as error:
        raise ApiError(408, "The body stopped arriving, or came too slowly.", "request_timeout") from error
    return data


def _parse(data: bytearray) -> Any:
    if len(data) > MAX_TEXT:
        in_pictures = sum(match.end() - match.start() for match in _BASE64.finditer(data))
        if len(data) - in_pictures > MAX_TEXT:
            raise _too_large("Apart from its pictures, the body", MAX_TEXT)
    try:
        return parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from error
