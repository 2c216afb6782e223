"""A reply as it is generated: an iterator, also for asyncio, that can be cancelled from any thread."""

import math
import os
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

from axllm.base.errors import AxllmError
from axllm.base.results import Chunk, Reply
from axllm.model.description import Progress
from axllm.scheduler.generation import Generation, Written
from axllm.scheduler.task import Ended, Progressed

if TYPE_CHECKING:
    from axllm.api.engine import Engine

_STREAMS: "WeakSet[Stream]" = WeakSet()


class Stream(Iterator[Chunk]):
    """Work begins with the first read, and stays a few chunks ahead. At the end, `reply` holds the whole."""

    def __init__(self, engine: "Engine") -> None:
        self.reply: Reply | None = None
        self._engine = engine
        self._ended = False
        self._reading: AbstractContextManager[object] = threading.RLock()
        _STREAMS.add(self)

    @abstractmethod
    def cancel(self) -> None:
        """Stop within one pass. The reader still gets a last chunk, with the finish reason 'cancelled'."""

    def close(self) -> None:
        """Cancel, and drop what has not been read."""
        self.cancel()
        # A signal handler or a callback can get here in the middle of a read, and must leave the end to that read.
        if not self._engine.worker.in_forked_child and not self._reading._is_owned():  # type: ignore[attr-defined]
            with self._reading:
                self._read_to_end()

    def result(self) -> Reply:
        """Generate the rest, and return the whole reply."""
        with self._reading:
            self._read_to_end()
        if not self.reply:
            raise AxllmError("This stream has failed, so it has no reply.")
        return self.reply

    @abstractmethod
    def __aiter__(self) -> AsyncIterator[Chunk]:
        """The event loop never blocks. Leaving the loop early cancels the reply."""

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _read_to_end(self) -> None:
        """Wait for the end, and drop the chunks."""


class _RefusingLock:
    """Stands in a forked child for the lock of a stream that only the parent can finish."""

    def __init__(self, engine: "Engine") -> None:
        self._worker = engine.worker

    def __enter__(self) -> None:
        self._worker.refuse_forked_child()

    def __exit__(self, *exception: object) -> None:
        pass


def _replace_locks() -> None:
    """A thread that was reading at the fork does not exist in the child, so it would never let go there."""
    for stream in _STREAMS:
        stream._reading = threading.RLock() if stream._ended else _RefusingLock(stream._engine)


os.register_at_fork(after_in_child=_replace_locks)


_AHEAD = 16  # chunks that may wait for the reader, so that its work overlaps the device's


class TaskStream(Stream):
    def __init__(
        self, engine: "Engine", task: Generation, progress: Progress | None, cancel: threading.Event | None
    ) -> None:
        super().__init__(engine)
        self._task, self._progress = task, progress
        task.wants_progress, task.cancel_event = progress is not None, cancel
        self._started = False
        self._chunks: deque[Chunk] = deque()  # received, and not yet read
        self._wants_chunks = True  # False once only the whole reply matters
        self._chunks_received = 0
        self._tokens_read: dict[int, int] = {}  # by choice
        self._cut_short = False  # by a reader that has seen only `_tokens_read`
        self._on_reply: Callable[[Reply], None] | None = None

    def cancel(self) -> None:
        self._task.cancel_requested = True
        if self._started and not self._ended:
            self._engine.worker.wake()

    def __next__(self) -> Chunk:
        with self._reading:
            while not self._chunks and not self._ended:
                self._receive()
            if self._chunks:
                return self._chunks.popleft()
        raise StopIteration

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        import asyncio

        if not self._ended:
            self._engine.worker.refuse_forked_child()  # no event would ever come
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def on_event() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        self._task.on_event = on_event
        try:
            while not self._ended:
                self._ask_for_more()
                while self._started and self._task.events.empty() and not self._ended:
                    await arrived.wait()
                    arrived.clear()
                if self._progress:  # a caller's function, which may take long
                    await asyncio.to_thread(self._receive_locked)
                else:
                    self._receive_locked()
                while self._chunks:
                    yield self._chunks.popleft()
        finally:
            self.cancel()

    def __del__(self) -> None:
        self.cancel()  # else it would keep its cache rows for good

    def _run_ahead(self) -> None:
        """Nobody will read chunks any more, so the task need not wait for that."""
        if not self._task.cancelled:
            self._task.chunks_allowed = math.inf
            self._wants_chunks = False
            if self._started:
                self._engine.worker.wake()

    def _ask_for_more(self) -> None:
        task, worker = self._task, self._engine.worker

        if task.cancelled:
            self._cut_short = self._wants_chunks
            self.cancel()
        elif not self._started:
            task.chunks_allowed = _AHEAD if self._wants_chunks else math.inf
            self._engine.enqueue([task])
            self._started = True  # only now is an event sure to come
        elif self._wants_chunks and task.chunks_allowed - self._chunks_received <= _AHEAD // 2:
            allowed_before, task.chunks_allowed = task.chunks_allowed, self._chunks_received + _AHEAD
            if task.chunks_sent >= allowed_before:  # else it has not paused, and will see the new limit
                worker.wake()

    def _read_to_end(self) -> None:
        self._run_ahead()
        while not self._ended:
            self._receive()
        self._chunks.clear()

    def _receive_locked(self) -> None:
        with self._reading:
            if not self._ended:
                self._receive()

    def _receive(self) -> None:
        """Wait for the task's next event. An error or an interrupt ends the stream, and the task with it."""
        try:
            self._ask_for_more()
            self._handle(self._engine.next_event(self._task) if self._started else Ended(None))
        except BaseException:
            self.cancel()
            self._ended = True
            raise
        finally:
            if self._ended and self._task.on_event:  # an event loop may be waiting for what this thread has taken
                self._task.on_event()

    def _handle(self, event: Written | Progressed | Ended) -> None:
        if isinstance(event, Progressed):
            self._engine.show_progress(self._task, event, None if self._cut_short else self._progress)
        elif isinstance(event, Ended):
            self._finish(event.error)
        elif self._wants_chunks and not self._cut_short:
            self._chunks.append(event.chunk)
            self._chunks_received += 1
            self._tokens_read[event.chunk.index] = event.tokens

    def _finish(self, error: BaseException | None) -> None:
        if error and not self._cut_short:
            raise error
        chunks, self.reply = self._task.finish(self._tokens_read if self._cut_short else None)
        chunks[-1].usage, chunks[-1].stats = self.reply.usage, self.reply.stats
        self._chunks.extend(chunks)
        self._ended = True
        if self._on_reply:
            self._on_reply(self.reply)


def start_together(streams: Sequence[Stream]) -> None:
    """Start new streams of one model at once, to run to their end unread. Collect each with `result`."""
    together = [_of_one_task(stream) for stream in streams]
    for stream in together:
        stream._run_ahead()
        stream._started = True
    try:
        if together:
            together[0]._engine.enqueue([stream._task for stream in together])
    except BaseException:
        for stream in together:
            stream.cancel()
            stream._ended = True
        raise


def on_reply(stream: Stream, callback: Callable[[Reply], None]) -> None:
    """Have a new stream pass its whole reply to `callback`, before the reader gets the last chunk."""
    _of_one_task(stream)._on_reply = callback


def _of_one_task(stream: Stream) -> TaskStream:
    assert isinstance(stream, TaskStream), "only a conversation makes another kind"
    return stream
