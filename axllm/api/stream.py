"""A reply as it is generated: an iterator, also for asyncio, that can be cancelled from any thread."""

import math
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from time import perf_counter
from typing import TYPE_CHECKING

from axllm.base.errors import AxllmError
from axllm.base.results import Chunk, Reply
from axllm.model.description import Progress
from axllm.scheduler.generation import Written, start_generation
from axllm.scheduler.task import Ended, Progressed, Request

if TYPE_CHECKING:
    from axllm.api.conversation import Turn
    from axllm.api.engine import Engine

_AHEAD = 16  # chunks that may wait for the reader, so that its work overlaps the device's


class Stream(Iterator[Chunk]):
    """Work begins with the first read, and stays a few chunks ahead. At the end, `reply` holds the whole.

    A conversation's turn that calls functions has several rounds, each a request of its own. They are read as one.
    """

    def __init__(
        self,
        engine: "Engine",
        request: Request,
        progress: Progress | None,
        cancel: threading.Event | None,
        waited: float,
        turn: "Turn | None",
    ) -> None:
        self.reply: Reply | None = None
        self._engine, self._progress, self._cancel_event, self._turn = engine, progress, cancel, turn
        self._reading = threading.RLock()
        self._chunks: deque[Chunk] = deque()  # received, and not yet read
        self._wants_chunks = True  # False once only the whole reply matters
        self._cancelled = self._ended = False
        asked_at = perf_counter() - request.setup_time - waited
        self._deadline = asked_at + (request.options.timeout or math.inf)  # one for all rounds
        self._begin_round(request)
        self._task.meter.waited_before = waited

    def cancel(self) -> None:
        """Stop within one pass. The reader still gets a last chunk, with the finish reason 'cancelled'."""
        self._cancelled = self._task.cancel_requested = True
        if self._started and not self._ended:
            self._engine.worker.wake()

    def close(self) -> None:
        """Cancel, and drop what has not been read."""
        self.cancel()
        # A signal handler or a callback can get here in the middle of a read, and must leave the end to that read.
        if not self._engine.worker.in_forked_child and not self._reading._is_owned():  # type: ignore[attr-defined]
            self._read_to_end()

    def result(self) -> Reply:
        """Generate the rest, and return the whole reply."""
        self._read_to_end()
        if not self.reply:
            raise AxllmError("This stream has failed, so it has no reply.")
        return self.reply

    def __next__(self) -> Chunk:
        with self._locked():
            while not self._chunks and not self._ended:
                self._advance()
            try:
                return self._chunks.popleft()
            except IndexError:
                raise StopIteration from None

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        """The event loop never blocks. Leaving the loop early cancels the reply."""
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def on_event() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        try:
            while not self._ended:
                self._engine.worker.refuse_forked_child()  # no event would ever come
                if self._turn and self._between_rounds:
                    if self._turn.has_announced and not self._task.cancelled:
                        finished = await self._turn.run_call_async()
                        if not self._ended:  # by a `close` meanwhile
                            self._chunks.append(finished)
                else:
                    self._task.on_event = on_event
                    self._ask_for_more()
                    while self._started and self._task.events.empty() and not self._ended:
                        await arrived.wait()
                        arrived.clear()
                if self._progress:  # a caller's function, which may take long
                    await asyncio.to_thread(self._advance_locked)
                else:
                    self._advance_locked()
                while self._chunks:
                    yield self._chunks.popleft()
        except Exception:
            self._ended = True
            raise
        finally:
            self.cancel()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_task"):  # Ctrl-C may have cut __init__ short
            self.cancel()  # else it would keep its cache rows for good

    def _locked(self) -> AbstractContextManager[object]:
        """A forked child must not wait for the lock: the thread that held it at the fork does not exist there."""
        if self._ended:
            return nullcontext()
        self._engine.worker.refuse_forked_child()
        return self._reading

    def _begin_round(self, request: Request) -> None:
        self._started = self._between_rounds = False
        self._chunks_received = 0
        self._tokens_read: dict[int, int] = {}  # by choice
        self._cut_short = False  # by a reader that has seen only `_tokens_read`
        task = start_generation(request)
        task.wants_progress, task.cancel_event = self._progress is not None, self._cancel_event
        task.deadline = self._deadline
        self._task = task
        if self._cancelled:  # by another thread, while the round was being made
            self.cancel()

    def _read_to_end(self) -> None:
        """Wait for the end, and drop the chunks."""
        with self._locked():
            self._run_ahead()
            while not self._ended:
                self._advance()
            self._chunks.clear()

    def _run_ahead(self) -> None:
        """Nobody will read chunks any more, so the task need not wait for that."""
        if not self._task.cancelled:
            self._task.chunks_allowed = math.inf
            self._wants_chunks = False
            if self._started:
                self._engine.worker.wake()

    def _ask_for_more(self) -> None:
        task = self._task
        if task.is_unwanted:
            self._cut_short = self._wants_chunks
            self.cancel()
        elif task.cancelled:  # out of time; the reader still gets all that was written
            self._engine.worker.wake()
        elif not self._started:
            task.chunks_allowed = _AHEAD if self._wants_chunks else math.inf
            self._engine.enqueue([task])
            self._started = True  # only now is an event sure to come
        elif self._wants_chunks and task.chunks_allowed - self._chunks_received <= _AHEAD // 2:
            allowed_before, task.chunks_allowed = task.chunks_allowed, self._chunks_received + _AHEAD
            if task.chunks_sent >= allowed_before:  # else it has not paused, and will see the new limit
                self._engine.worker.wake()

    def _advance_locked(self) -> None:
        with self._locked():
            if not self._ended:
                self._advance()

    def _advance(self) -> None:
        """Wait for the task's next event, or take a step between rounds. An error or an interrupt ends the stream."""
        task = self._task
        try:
            if self._turn and self._between_rounds:
                self._advance_calls(self._turn)
            else:
                self._engine.worker.refuse_forked_child()  # a callback may have forked
                self._ask_for_more()
                self._handle(task.events.get() if self._started else Ended(None))
        except BaseException:
            self.cancel()
            self._ended = True
            raise
        finally:
            if self._ended and task.on_event:  # an event loop may be waiting for what this thread has taken
                task.on_event()

    def _advance_calls(self, turn: "Turn") -> None:
        """To announce a call and to run it are two steps, so that the reader can act between them."""
        if self._task.cancelled:
            self._go_on(turn.after_calls(self._task.cancel_reason))
        elif turn.has_announced:
            self._chunks.append(turn.run_call())
        elif announcement := turn.announce_call():
            self._chunks.append(announcement)
        else:
            self._go_on(turn.after_calls(None))

    def _handle(self, event: Written | Progressed | Ended) -> None:
        if isinstance(event, Progressed):
            self._engine.show_progress(self._task, event, None if self._cut_short else self._progress)
        elif isinstance(event, Ended):
            self._end_round(event.error)
        elif self._wants_chunks and not self._cut_short:
            self._chunks.extend(self._turn.show([event.chunk]) if self._turn else [event.chunk])
            self._chunks_received += 1
            self._tokens_read[event.chunk.index] = event.tokens

    def _end_round(self, error: BaseException | None) -> None:
        if error and not self._cut_short:
            raise error
        chunks, reply = self._task.finish(self._tokens_read if self._cut_short else None)
        if self._turn:
            self._turn.record(reply)
        if self._turn and self._turn.runs_functions:
            self._chunks.extend(self._turn.show(chunks))
            self._between_rounds = True
        else:
            self._end(chunks, reply)

    def _go_on(self, following: Request | Reply) -> None:
        """With the turn's next request, or its whole reply."""
        if isinstance(following, Reply):
            self._end([Chunk(0, finish_reason=following.finish_reason)], following)
        else:
            on_event = self._task.on_event
            self._begin_round(following)
            self._task.on_event = on_event

    def _end(self, chunks: list[Chunk], reply: Reply) -> None:
        chunks[-1].usage, chunks[-1].stats = reply.usage, reply.stats
        self._chunks.extend(chunks)
        self.reply = reply
        self._ended = True
        if self._turn:
            self._turn.end()


def run_together(engine: "Engine", streams: Sequence[Stream]) -> None:
    """The work of `Engine.start`."""
    for stream in streams:
        stream._run_ahead()
        stream._started = True
    try:
        engine.enqueue([stream._task for stream in streams])
    except BaseException:
        for stream in streams:
            stream.cancel()
            stream._ended = True
        raise
