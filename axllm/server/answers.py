"""Sending a reply, whole or as a stream, in the words of whichever protocol asked for it."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from axllm.api.stream import Stream
from axllm.base.files import encode_json
from axllm.base.results import Chunk, Reply
from axllm.base.stats import Totals
from axllm.server.protocol import ApiError, error_response, json_response, shutting_down


class Traffic:
    """Limits, counts and stops the requests in flight. Only the event loop uses it."""

    def __init__(self, parallel: int, max_queue: int) -> None:
        self.totals = Totals()
        self.endings: Counter[str] = Counter()
        self.in_flight = 0  # waiting for a model, being prepared, queued or running
        self._parallel, self._max_queue = parallel, max_queue
        self._stopping = False
        self._cancels: list[Callable[[], None]] = []

    @contextmanager
    def place(self) -> Iterator[None]:
        self.check_running()
        if self.in_flight >= self._parallel + self._max_queue:
            load = f"{self._parallel} running and {self._max_queue} waiting"
            raise ApiError(429, f"The server is at its limit of requests: {load}. Try again shortly.", "queue_full")
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    @contextmanager
    def stopped_by(self, cancel: Callable[[], None]) -> Iterator[None]:
        """`cancel` is called when the server stops, and at the block's end."""
        self.check_running()
        self._cancels.append(cancel)
        try:
            yield
        finally:
            self._cancels.remove(cancel)
            cancel()

    def check_running(self) -> None:
        if self._stopping:
            raise shutting_down()

    def count(self, reply: Reply | None) -> None:
        """None is a reply that failed."""
        if reply:
            self.totals.add(reply.usage, reply.stats)
        self.endings["error" if not reply else "cancelled" if is_cancelled(reply) else reply.finish_reason] += 1

    def stop(self) -> None:
        """Refuse new requests, and end the others within one pass."""
        self._stopping = True
        for cancel in self._cancels:
            cancel()


def is_cancelled(reply: Reply) -> bool:
    return any(choice.finish_reason == "cancelled" for choice in reply.choices)


KEEP_ALIVE = 2.0  # seconds of silence before a stream is sent something that means nothing

log = logging.getLogger(__name__)


class Writer(Protocol):
    """One protocol's words for one reply."""

    media_type: str  # of a stream
    keep_alive: bytes

    def whole(self, reply: Reply) -> dict[str, Any]: ...

    def start(self) -> Iterable[bytes]: ...

    def chunk(self, chunk: Chunk) -> Iterable[bytes]: ...

    def end(self, reply: Reply) -> Iterable[bytes]: ...

    def error(self, error: ApiError) -> Iterable[bytes]: ...


@dataclass
class Outcome:
    """What became of a request, for the log and the metrics."""

    model: str | None = None
    reply: Reply | None = None
    error: ApiError | None = None
    prompt_tokens: int | None = None  # of texts to embed


def outcome_of(scope: Scope) -> Outcome:
    return scope.setdefault("state", {}).setdefault("outcome", Outcome())


def sse(data: Any, event: str | None = None) -> bytes:
    """One server-sent event. `data` is sent as JSON, unless it is bytes."""
    name = f"event: {event}\n".encode() if event else b""
    return name + b"data: " + (data if isinstance(data, bytes) else encode_json(data)) + b"\n\n"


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


class Answer(Response):
    """No chunk is buffered here: a client that reads slowly holds up its own stream, and only that."""

    def __init__(self, stream: Stream, streaming: bool, writer: Writer, traffic: Traffic, held: AsyncExitStack) -> None:
        """`held` is its place and its model, which it gives up when it ends."""
        super().__init__()
        self._stream, self._streaming, self._writer = stream, streaming, writer
        self._traffic, self._held = traffic, held
        self._last_sent = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = outcome_of(scope)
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
            await error_response(scope["path"], outcome.error)(scope, receive, send)
        else:
            whole = await asyncio.to_thread(lambda: json_response(self._writer.whole(self._stream.result())))
            await whole(scope, receive, send)

    async def _send_chunks(self, send: Send, outcome: Outcome) -> None:
        headers = [
            (b"content-type", self._writer.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, self._writer.start())
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await self._read(outcome, send)
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE - monotonic())
            if monotonic() >= self._last_sent + KEEP_ALIVE:
                self._last_sent = monotonic()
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
        self._traffic.count(outcome.reply)

    async def _write(self, send: Send, parts: Iterable[bytes], more: bool = True) -> None:
        if (body := b"".join(parts)) or not more:
            self._last_sent = monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})
