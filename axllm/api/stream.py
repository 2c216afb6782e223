"""A reply as it is generated: an iterator, also for asyncio, that can be cancelled from any thread."""

import os
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager
from weakref import WeakSet

from axllm.api.engine import Engine
from axllm.decoding.results import Chunk, Reply
from axllm.errors import AxllmError

_STREAMS: "WeakSet[Stream]" = WeakSet()


class Stream(Iterator[Chunk]):
    """Work begins with the first read, and stays a few chunks ahead. At the end, `reply` holds the whole."""

    def __init__(self, engine: Engine) -> None:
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

    def __init__(self, engine: Engine) -> None:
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
