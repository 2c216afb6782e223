"""Sending an answer: an error, or a reply in the words of whichever protocol asked for it, whole or as a stream."""

import asyncio
import json
import logging
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from axllm.api.stream import Stream
from axllm.base.errors import AxllmError, ContextOverflowError, InputError
from axllm.base.files import encode_json
from axllm.base.messages import ToolCall
from axllm.base.results import Chunk, Logprob, Reply

Json = dict[str, Any]

KEEP_ALIVE = 2.0  # seconds after which a stream is sent something that means nothing, so that it is never silent
_HEADERS = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
_HIDDEN_TOOLS = "Open WebUI adds tools of its own, unless you untick Builtin Tools in the model's capabilities."

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)  # whole, for the log
        self.status, self.code, self.param = status, code, param
        self.message = _without_paths(message) if status >= 500 else message

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextOverflowError):
            message = f"{error} {_HIDDEN_TOOLS}" if error.tools_take_the_room else str(error)
            return cls(400, message, "context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, str(error) if isinstance(error, AxllmError) else "The server failed; its log says why.")


def _without_paths(message: str) -> str:
    """A client must not learn where the server keeps its files. Whole sentences go, since a path may have spaces."""
    sentences = re.split(r"(?<=\.)\s+", message)
    kept = [sentence for sentence in sentences if "/" not in sentence]
    return message if kept == sentences else " ".join([*kept, "The server's log says what failed."])


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", "shutting_down")


def invalid(param: str, expected: str) -> ApiError:
    return ApiError(400, f"{param} must be {expected}.", param=param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, "unsupported_parameter", param)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode_json(value), status, _HEADERS.get(status), "application/json")


@dataclass(frozen=True)
class Protocol:
    """What the rest of the server must know of one API. Its file declares it."""

    prefix: str  # of its paths. A request belongs to the protocol with the longest one that fits.
    routes: list[Route]
    error_body: Callable[[ApiError], Json]
    header: str = ""  # on paths that another protocol has too, the header by which its clients are known

    def fits(self, scope: Scope) -> bool:
        return scope["path"].startswith(self.prefix) and (not self.header or self.header in Headers(scope=scope))


def with_protocol(app: ASGIApp, protocols: list[Protocol]) -> ASGIApp:
    """Note each request's protocol before anything can refuse it, so that every error has the right shape."""

    async def note(scope: Scope, receive: Receive, send: Send) -> None:
        fitting = [protocol for protocol in protocols if protocol.fits(scope)]
        scope["protocol"] = max(fitting, key=lambda protocol: len(protocol.prefix))
        await app(scope, receive, send)

    return note


def protocol_of(scope: Scope) -> Protocol:
    protocol: Protocol = scope["protocol"]
    return protocol


class HeaderRoute(Route):
    """For a path that two protocols share. It takes only the requests of the one that is known by its header."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if protocol_of(scope).header else (Match.NONE, {})


def error_response(scope: Scope, error: ApiError) -> Response:
    return json_response(protocol_of(scope).error_body(error), error.status)


@dataclass
class Outcome:
    """What became of a request, for the log and the metrics."""

    model: str | None = None
    began_reply: bool = False
    reply: Reply | None = None
    error: ApiError | None = None
    prompt_tokens: int | None = None  # of texts to embed
    audio_seconds: float | None = None  # of a recording that was transcribed


def outcome_of(scope: Scope) -> Outcome:
    outcome: Outcome = scope.setdefault("state", {}).setdefault("outcome", Outcome())
    return outcome


class Writer(ABC):
    """One protocol's words for one reply. Unless it says otherwise, its stream is of server-sent events."""

    media_type = "text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    def start(self) -> list[bytes]:
        return []

    @abstractmethod
    def chunk(self, chunk: Chunk) -> list[bytes]: ...

    @abstractmethod
    def end(self, reply: Reply) -> list[bytes]: ...

    @abstractmethod
    def error(self, error: ApiError) -> list[bytes]: ...


def sse(data: Any, event: str | None = None) -> bytes:
    """One server-sent event. `data` is sent as JSON, unless it is bytes."""
    name = f"event: {event}\n".encode() if event else b""
    return name + b"data: " + (data if isinstance(data, bytes) else encode_json(data)) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def ending_json(field: str, reason: str | None) -> Json:
    """Typed clients reject a reason that their API lacks. So ours goes beside it, under vLLM's name for the detail."""
    return {field: "length", "stop_reason": reason} if reason in ("runaway", "timeout") else {field: reason}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def logprob_json(item: Logprob) -> Json:
    def token(x: Logprob) -> Json:
        return {"token": x.token, "logprob": x.logprob, "bytes": x.bytes}

    return token(item) | {"top_logprobs": list(map(token, item.top))}


def timings(reply: Reply) -> dict[str, float]:
    """In seconds. The first token's time and the total include the queue's."""
    stats = reply.stats
    return {
        "queue_time": stats.queue_time,
        "time_to_first_token": stats.queue_time + stats.time_to_first_token,
        "total_time": stats.queue_time + stats.total_time,
        "decode_tokens_per_second": stats.decode_tokens_per_second,
    }


@asynccontextmanager
async def until_client_leaves(receive: Receive, cancel: Callable[[], None]) -> AsyncIterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


def is_cancelled(reply: Reply) -> bool:
    return any(choice.finish_reason == "cancelled" for choice in reply.choices)


class Answer(Response):
    """No chunk is buffered here: a client that reads slowly holds up its own stream, and only that."""

    def __init__(self, stream: Stream, streaming: bool, writer: Writer, held: AsyncExitStack) -> None:
        """`held` is its place and its model, which it gives up when it ends."""
        super().__init__()
        self._stream, self._streaming, self._writer = stream, streaming, writer
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = outcome_of(scope)
        outcome.began_reply = True
        async with self._held, until_client_leaves(receive, self._stream.cancel):
            if self._streaming:
                await self._send_chunks(send, outcome)
            else:
                await self._read(outcome, None)
        # The place is free by now, so a client that goes straight on is never refused for its own last request.
        if self._streaming:
            last = self._writer.error(outcome.error) if outcome.error else self._writer.end(self._stream.result())
            await self._write(send, last, more=False)
        elif outcome.error:
            await error_response(scope, outcome.error)(scope, receive, send)
        else:
            whole = await asyncio.to_thread(lambda: json_response(self._writer.whole(self._stream.result())))
            await whole(scope, receive, send)

    async def _send_chunks(self, send: Send, outcome: Outcome) -> None:
        headers = {"content-type": self._writer.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        await self._write(send, self._writer.start())
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await self._read(outcome, send)
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            await self._write(send, [self._writer.keep_alive])

    async def _read(self, outcome: Outcome, send: Send | None) -> None:
        try:
            async for chunk in self._stream:
                if send and chunk.finish_reason != "cancelled":
                    await self._write(send, self._writer.chunk(chunk))
            outcome.reply = self._stream.result()
            if is_cancelled(outcome.reply):  # if the cause is that its client left, nobody reads this
                outcome.error = shutting_down()
        except Exception as error:
            outcome.error = ApiError.of(error)
            if outcome.error.status >= 500:
                log.error("A request failed.", exc_info=error)

    async def _write(self, send: Send, parts: list[bytes], more: bool = True) -> None:
        if (body := b"".join(parts)) or not more:
            await send({"type": "http.response.body", "body": body, "more_body": more})
