"""What the scheduler runs: a request, its task, and the sequences of tokens that the task wants the model to read."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from axllm.base.options import Options
from axllm.base.stats import Meter
from axllm.base.tensors import Array
from axllm.model.adapters import Adapter
from axllm.runtime.logits import Logits
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Prompt, Segment, Slot

if TYPE_CHECKING:
    from axllm.chat.constraint import CallGrammar, Constraint
    from axllm.chat.reply_formats import ReplyFormat
    from axllm.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")

_numbers = itertools.count()
DraftCost = Callable[[int], float]  # what a pass costs in decode steps, by its real rows


@dataclass
class Request:
    """Everything that one reply needs, already checked."""

    prompt: Prompt
    options: Options
    max_tokens: int  # as far as the context allows
    tokenizer: "Tokenizer"
    stop_ids: list[int]
    adapter: Adapter | None
    reply_format: "ReplyFormat"
    chat: bool = False
    in_thought: bool = False  # the template has opened a think block
    constraint: "Constraint | None" = None  # of the whole reply
    call_grammar: "CallGrammar | None" = None  # of each call that the model chooses to open
    dropped_messages: int = 0
    setup_time: float = 0.0


class Progressed(NamedTuple):
    done: int
    total: int


class Ended(NamedTuple):
    error: BaseException | None


class Sequence:
    """A prompt and the tokens after it. Its slot holds a prefix of them, and the rest is pending."""

    def __init__(self, task: "AnyTask", prompt: Prompt, tokens: list[int], slot: Slot | None = None) -> None:
        self.task, self.prompt, self.tokens = task, prompt, tokens
        self.slot = slot  # None until it is admitted, and again when its rows are taken from it
        self.wants_pass = True  # False for a beam that waits for the others
        self.finished = False
        self.checkpoints = set(prompt.checkpoints)  # lengths at which its recurrent state is kept
        self.awaited_prefix = 0  # the tokens that it has been waiting for another sequence to compute
        self.waiting_since: int | None = None  # a pass's number: its place in the line for the next
        self.has_run = False

    def __len__(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    @property
    def live_slot(self) -> Slot:
        assert self.slot is not None, "only an admitted sequence is run"
        return self.slot

    @property
    def is_ready(self) -> bool:
        """For a pass. A progress callback may cancel its task before it returns, so the order of the two matters."""
        return self.wants_pass and not (self.finished or self.task.in_callback or self.task.cancelled)

    @property
    def pending(self) -> int:
        return len(self.prompt.ids) + len(self.tokens) - self.live_slot.length

    @property
    def next_piece(self) -> int:
        """The pending tokens up to the next checkpoint, where a pass must end."""
        if not self.checkpoints:
            return self.pending
        held = self.live_slot.length
        return min([length for length in self.checkpoints if length > held], default=len(self)) - held

    @property
    def picture_tokens(self) -> int:
        """The pending tokens up to the end of the last picture that only prefill passes can read."""
        return max(0, self.prompt.prefill_until - self.live_slot.length) if self.prompt.spans else 0

    @property
    def keys(self) -> Array:
        return np.concatenate((self.prompt.keys, np.array(self.tokens, np.int64)))

    @property
    def reusable_keys(self) -> Array:
        """Those whose rows may come from a cache. The last token is run again, if its output is wanted."""
        return self.keys if self.task.works_ahead else self.keys[:-1]

    def segment(self, count: int, draft: list[int]) -> Segment:
        """The next `count` pending tokens, and then the guesses."""
        slot, prompt = self.live_slot, self.prompt
        start = slot.length
        in_reply = start - len(prompt.ids)
        if in_reply >= 0:
            ids = self.tokens[in_reply : in_reply + count]
        else:
            ids = (prompt.ids[start : start + count] + self.tokens)[:count]
        has_own_keys = prompt.spans or start == 0  # the first key may be salted
        return Segment(slot, ids + draft, prompt if has_own_keys else None)

    def fork(self, tokens: list[int]) -> "Sequence":
        """A sequence that goes on from this one, and shares its cache rows."""
        twin = Sequence(self.task, self.prompt, tokens, None if self.slot is None else self.slot.fork())
        twin.waiting_since, twin.has_run = self.waiting_since, self.has_run
        return twin


@dataclass(slots=True)
class Output:
    """One row of the last pass. The post model runs only if its logits are asked for."""

    runner: Runner
    row: int
    known_logits: Logits | None = None

    def logits(self, for_shortlist: bool = False) -> Logits:
        return self.runner.post(self.row, for_shortlist) if self.known_logits is None else self.known_logits

    def hidden(self) -> Array:
        return self.runner.hidden(self.row)


class Task(Generic[T]):
    """One request in progress. The scheduler's thread runs it, and tells its caller about it through `events`.

    The two threads share no lock, so an interrupt in the caller's can leave nothing half done.
    Each attribute is written by one of them only.
    """

    result: T  # once it has ended without an error, unless it was cancelled
    keeps_prompt_logits = False  # a repeat of its prompt takes the logits again, without a pass
    works_ahead = False  # it only fills the cache, so it needs no output and yields to all other tasks
    reads_once = False  # its sequences are separate texts that get no reply, so no cache is searched or filled

    def __init__(self, adapter: Adapter | None = None, setup_time: float = 0.0) -> None:
        self.number = next(_numbers)
        self.adapter = adapter
        self.events: SimpleQueue[Any] = SimpleQueue()

        # The caller's side
        self.cancel_requested = False
        self.cancel_event: threading.Event | None = None
        self.deadline = math.inf  # by `perf_counter`
        self.wants_progress = False
        self.progress_seen = 0
        self.chunks_allowed = math.inf
        self.on_event: Callable[[], None] | None = None

        # The scheduler's side
        self.sequences: list[Sequence] = []
        self.meter = Meter(setup_time)
        self.error: BaseException | None = None
        self.progress_sent = 0
        self.chunks_sent = 0
        self.outbox: list[object] = []  # events that wait until the device is busy again

    @property
    def cancelled(self) -> bool:
        """By its caller, or by its deadline."""
        return self.is_unwanted or perf_counter() >= self.deadline

    @property
    def is_unwanted(self) -> bool:
        return self.cancel_requested or (self.cancel_event is not None and self.cancel_event.is_set())

    @property
    def cancel_reason(self) -> str:
        """The finish reason of what it leaves unfinished."""
        return "cancelled" if self.is_unwanted else "timeout"

    @property
    def paused(self) -> bool:
        """Its reader has fallen behind."""
        return self.chunks_sent >= self.chunks_allowed

    @property
    def in_callback(self) -> bool:
        """Its caller's progress function has not returned yet, and may still cancel it."""
        return self.progress_sent > self.progress_seen

    def begin(self) -> None:
        """Called once, between two passes."""

    def advance(self, sequence: Sequence, output: Output) -> None:
        """All of the sequence has been read. Give it more tokens, fork it, or finish it.

        Read the output before changing anything: that may fail for another's fault, and then this is called again.
        """
        raise NotImplementedError

    def draft(self, sequence: Sequence, most: int, cost: DraftCost) -> list[int]:
        """Guesses at the sequence's next tokens, if checking them pays."""
        return []

    def remaining(self, sequence: Sequence) -> int:
        """The most tokens that the sequence may still get."""
        return 0

    def send(self, event: object) -> None:
        self.outbox.append(event)
        self.deliver()

    def deliver(self) -> None:
        for event in self.outbox:
            self.events.put(event)
        self.outbox.clear()
        if self.on_event:
            self.on_event()

    def report_progress(self, sequence: Sequence) -> None:
        if self.wants_progress and not self.meter.tokens:
            total = len(sequence.prompt)
            self.send_progress(min(len(sequence.live_slot), total), total)

    def send_progress(self, done: int, total: int) -> None:
        self.progress_sent += 1
        self.send(Progressed(done, total))


AnyTask = Task[Any]


class Prefill(Task[T]):
    """Read a prompt, and then call a function with its slot and its last output."""

    def __init__(self, prompt: Prompt, adapter: Adapter | None, then: Callable[[Slot, Output], T]) -> None:
        super().__init__(adapter)
        self.sequences = [Sequence(self, prompt, [])]
        self._then = then

    def advance(self, sequence: Sequence, output: Output) -> None:
        self.result = self._then(sequence.live_slot, output)
        sequence.finished = True


class WorkAhead(Prefill[int]):
    """Read the start of a prompt that is still to come, while the device has nothing else to do."""

    works_ahead = True

    def __init__(self, prompt: Prompt, adapter: Adapter | None) -> None:
        super().__init__(prompt, adapter, lambda slot, output: len(slot))
        self.result = 0  # the tokens read, if it is cancelled


class FunctionCall(Task[T]):
    """A function that needs the device or the caches to itself, between two passes."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._function = function

    def begin(self) -> None:
        self.result = self._function()
