"""The tasks that write a reply: by sampling, with drafts that guess ahead, or by beam search."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from axllm.base.errors import InputError, InvalidReplyError
from axllm.base.results import Chunk, Reply
from axllm.base.tensors import Array
from axllm.runtime.logits import Logits
from axllm.runtime.slot import PromptLogits
from axllm.scheduler.choice import ChoiceWriter
from axllm.scheduler.sampling import NO_TOKEN_LEFT, log_softmax, top
from axllm.scheduler.task import DraftCost, Output, Request, Sequence, Task

# The chance that a guess is right, by where its match lies and by the match's length. These are
# rounded from recorded replies; the reply's own record soon outweighs them.
_PROMPT, _REPLY, _RESUMED = range(3)  # the last is a copy that goes on just after an edit
_LENGTHS = (0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7, 7, 8)  # length -> column
_PRIORS = (
    (0.0, 0.2, 0.45, 0.6, 0.75, 0.85, 0.9, 0.94, 0.97),
    (0.0, 0.15, 0.35, 0.45, 0.5, 0.6, 0.7, 0.85, 0.94),
    (0.4, 0.55, 0.75, 0.85, 0.9, 0.92, 0.93, 0.95, 0.97),
)
_MARGIN = 1.1  # a draft must promise this much more than it costs
_PRIOR_WEIGHT = 6
_COPY = 6  # a match this long is a copy, which may resume after an edit
_EDIT = 12  # the longest edit, in tokens
_LONGEST = len(_LENGTHS) - 1


class Written(NamedTuple):
    chunk: Chunk
    tokens: int  # that its choice has with it


def start_generation(request: Request) -> "Generation":
    return BeamSearch(request) if request.options.beam_width else Sampling(request)


class Generation(Task[None], ABC):
    """It begins as one sequence, the prompt, which forks into the choices."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.adapter, request.setup_time)
        self.request = request
        self.sequences = [Sequence(self, request.prompt, [])]
        # Running the last token again rounds differently, which would break the promise of a seed.
        self.keeps_prompt_logits = request.options.seed is not None
        self._wants_shortlist = request.options.is_random and request.options.top_k > 0

    def advance(self, sequence: Sequence, output: Output) -> None:
        logits = output.logits(self._wants_shortlist)
        if self.keeps_prompt_logits and not self.meter.tokens:
            sequence.live_slot.prompt_logits = PromptLogits(len(sequence), logits.copy())
        self._extend(sequence, logits)

    def remaining(self, sequence: Sequence) -> int:
        return self.request.max_tokens - len(sequence.tokens)

    @abstractmethod
    def _extend(self, sequence: Sequence, logits: Logits) -> None: ...

    @abstractmethod
    def finish(self, tokens_read: dict[int, int] | None) -> tuple[list[Chunk], Reply]:
        """The last chunks and the reply, once the scheduler has let go. What is unfinished gets `cancel_reason`.

        `tokens_read` says, by choice, how far a reader that cancelled had come. The reply then ends there.
        """

    def _reply(self, writers: list[ChoiceWriter], ranked: bool) -> Reply:
        """`ranked` numbers the choices by their place, since none of them was streamed."""
        request = self.request
        best = writers[: request.options.n]
        choices = [writer.choice(rank if ranked else writer.index) for rank, writer in enumerate(best)]
        return Reply(
            **vars(choices[0]),
            choices=choices,
            usage=self.meter.usage(len(request.prompt)),
            stats=self.meter.stats(len(request.prompt), choices[0].finish_reason),
            dropped_messages=request.dropped_messages,
        )


class Sampling(Generation):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        options = request.options
        self._writers = [ChoiceWriter(request, index) for index in range(options.width)]
        self._writer_of: dict[Sequence, ChoiceWriter] = {}
        self._drafters: dict[Sequence, Drafter] = {}
        self._streams = options.width == options.n  # best_of knows its winners only at the end
        self._last_chunks: list[Chunk] = []

    def begin(self) -> None:
        """What is forced at the reply's start rides along in the prompt's last pass."""
        if not self._writers[0].may_be_forced or self.cancelled:
            return
        trial = ChoiceWriter(self.request, 0)
        for _ in trial.accept_forced():
            pass
        (opening,) = self.sequences
        opening.tokens = trial.tokens
        if trial.finish_reason:  # the model has no say at all
            self._fork(opening)

    def _extend(self, sequence: Sequence, logits: Logits) -> None:
        for fork in [sequence] if sequence in self._writer_of else self._fork(sequence):
            writer = self._writer_of[fork]
            self._publish(fork, writer, writer.sample(logits))
            if writer.may_be_forced:
                for chunk in writer.accept_forced():
                    self._publish(fork, writer, chunk)

    def _fork(self, opening: Sequence) -> list[Sequence]:
        self._writer_of = {opening.fork(writer.tokens): writer for writer in self._writers}
        self.sequences = list(self._writer_of)
        for sequence, writer in self._writer_of.items():
            for token in opening.tokens:
                self._publish(sequence, writer, writer.accept(token, None))
        return self.sequences

    def _publish(self, sequence: Sequence, writer: ChoiceWriter, chunk: Chunk) -> None:
        self.meter.tokens += 1
        sequence.finished = writer.finish_reason is not None
        if sequence.finished and all(other.finish_reason for other in self._writers):
            self._last_chunks = [chunk]  # it waits for the usage and statistics
        elif self._streams and self.chunks_allowed < math.inf and _says_something(chunk):
            self.chunks_sent += 1
            self.outbox.append(Written(chunk, len(writer.tokens)))

    def draft(self, sequence: Sequence, most: int, cost: DraftCost) -> list[int]:
        most = min(most, self.remaining(sequence) - 1)
        if most < 1 or sequence not in self._writer_of or not self.request.options.speculate:
            return []
        writer = self._writer_of[sequence]
        forced = writer.forced()[:most] if writer.may_be_forced else []  # some are left only if they need their scores
        if forced and len(forced) + 1 > cost(len(forced) + 1):
            return forced
        if sequence not in self._drafters:
            self._drafters[sequence] = Drafter(self.request.prompt.ids)
        return self._drafters[sequence].propose(sequence.tokens, most, cost)

    def finish(self, tokens_read: dict[int, int] | None) -> tuple[list[Chunk], Reply]:
        # Sequences refer to their task, so their slots would otherwise stay until the cycle collector runs.
        self._writer_of.clear()
        self._drafters.clear()
        chunks = self._last_chunks
        if tokens_read is not None and self._streams:
            chunks = []
            for writer in self._writers:
                writer.rewind(tokens_read.get(writer.index, 0))
            self.meter.tokens = sum(len(writer.tokens) for writer in self._writers)
        writers = sorted(self._writers, key=lambda writer: -writer.cumulative)
        chunks += [writer.cancel(self.cancel_reason) for writer in writers if not writer.finish_reason]
        reply = self._reply(writers, ranked=not self._streams)
        return chunks if self._streams else _whole_chunks(reply), reply


class Beams:
    def __init__(self, request: Request) -> None:
        self._width, self._penalty = request.options.width, request.options.length_penalty
        self._candidates = self._width * max(2, 1 + len(request.stop_ids))  # enough even if every end is among them
        self.live = [ChoiceWriter(request, 0)]
        self._totals = [0.0]  # of the live beams, with penalties
        self._finished: list[tuple[float, ChoiceWriter]] = []
        self.rejection: InvalidReplyError | None = None

    def step(self, logits: list[Array]) -> list[int]:
        """Extend the live beams, each with its logits. Returns the place that each new beam's parent had.

        No beam is left when the search is over.
        """
        candidates = sorted(self._extensions(logits), key=lambda candidate: -candidate[0])
        before, parents = self.live, []
        self.live, self._totals = [], []
        for rank, (total, parent, token, logprobs) in enumerate(candidates[: self._candidates]):
            child = parent.fork()
            try:
                child.accept(token, logprobs)
            except InvalidReplyError as error:  # another beam may yet fit the schema
                self.rejection = error
                continue
            if not child.finish_reason:
                self.live.append(child)
                self._totals.append(total)
                parents.append(before.index(parent))
                if len(self.live) == self._width:
                    break
            elif rank < self._width:
                self._finished.append((self._score(total, child), child))
        self._finished = sorted(self._finished, key=lambda item: -item[0])[: self._width]
        full = len(self._finished) == self._width
        if full and self.live and self._score(self._totals[0], self.live[0]) <= self._finished[-1][0]:
            self.live, self._totals, parents = [], [], []
        return parents

    def _extensions(self, logits: list[Array]) -> Iterator[tuple[float, ChoiceWriter, int, Array]]:
        for beam, total, row in zip(self.live, self._totals, logits, strict=True):
            logprobs = log_softmax(row)
            np.copyto(row, logprobs)
            beam.restrict(row)
            yield from (
                (total + float(row[token]), beam, token, logprobs) for token in top(row, self._candidates).tolist()
            )

    def _score(self, total: float, beam: ChoiceWriter) -> float:
        return total / math.pow(max(len(beam.tokens), 1), self._penalty)

    def best(self) -> list[ChoiceWriter]:
        return [beam for _, beam in self._finished] + self.live


class BeamSearch(Generation):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._beams = Beams(request)
        self._logits: dict[Sequence, Array] = {}

    def _extend(self, sequence: Sequence, logits: Logits) -> None:
        self._logits[sequence] = logits.dense()
        sequence.wants_pass = False
        if len(self._logits) < len(self.sequences):
            return
        parents = self._beams.step([self._logits.pop(beam) for beam in self.sequences])
        if not self._beams.best():
            raise self._beams.rejection or InputError(NO_TOKEN_LEFT)
        self.meter.tokens = sum(len(beam.tokens) for beam in self._beams.best()[: self.request.options.n])
        forks = [
            self.sequences[parent].fork(beam.tokens) for parent, beam in zip(parents, self._beams.live, strict=True)
        ]
        self.sequences[0].finished = not forks
        self.sequences = forks or self.sequences[:1]

    def finish(self, tokens_read: dict[int, int] | None) -> tuple[list[Chunk], Reply]:
        writers = self._beams.best()
        for writer in writers:
            if not writer.finish_reason:
                writer.cancel(self.cancel_reason)
        reply = self._reply(writers, ranked=True)
        return _whole_chunks(reply), reply


def _whole_chunks(reply: Reply) -> list[Chunk]:
    return [Chunk(x.index, x.text, x.reasoning, x.tool_calls, x.finish_reason, x.logprobs) for x in reply.choices]


def _says_something(chunk: Chunk) -> bool:
    return bool(chunk.text or chunk.reasoning or chunk.tool_calls or chunk.finish_reason or chunk.logprobs)


class Drafter:
    """Guesses a reply's next tokens by looking up its last ones in the prompt and in the reply so far.

    Tokens are kept as characters, so that str.rfind does the searching.
    """

    def __init__(self, ids: list[int]) -> None:
        self._text = "".join(chr(token) for token in ids if token >= 0)
        self._source = 0  # where the guess for the next token stands; 0 is no guess
        self._length = 0
        self._kind = _PROMPT
        self._pushed = 0  # tokens of the reply
        self._reply_start = len(self._text)
        self._break = (0, -_EDIT - 1)  # where the last copy broke off: in its source, and in the text
        self._hits = [[prior * _PRIOR_WEIGHT for prior in row] for row in _PRIORS]
        self._tries = [[float(_PRIOR_WEIGHT)] * len(row) for row in _PRIORS]

    def _push(self, token: int) -> None:
        self._text += chr(token)
        if self._source:
            hit, column = self._text[self._source] == self._text[-1], _LENGTHS[min(self._length, _LONGEST)]
            self._hits[self._kind][column] += hit
            self._tries[self._kind][column] += 1
            if hit:
                self._source, self._length = self._source + 1, self._length + 1
                return
            if self._length >= (_COPY // 2 if self._kind == _RESUMED else _COPY):
                self._break = (self._source, len(self._text))
        self._search()

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._source = self._length = 0
        while self._length < _LONGEST and (at := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = at + self._length
        self._kind = _REPLY if self._source >= self._reply_start else _PROMPT
        source, edited = self._break[0], len(text) - self._break[1]
        if edited <= _EDIT and self._length < _COPY:
            at = text.find(text[-1], source, min(source + edited + _EDIT // 2, end))
            if at >= 0 or not edited:  # else guess that one token replaced another
                self._source, self._length, self._kind = max(at, source) + 1, int(at >= 0), _RESUMED

    def _chance(self, length: int) -> float:
        column = _LENGTHS[min(length, _LONGEST)]
        return self._hits[self._kind][column] / self._tries[self._kind][column]

    def propose(self, reply: list[int], most: int, cost: DraftCost) -> list[int]:
        """Up to `most` tokens after `reply`, or none if checking them would not pay."""
        for token in reply[self._pushed :]:
            self._push(token)
        self._pushed = len(reply)
        first = self._chance(self._length) if self._source else 0
        # Waiting one token loses one step if the guess is right, and saves a chunk if it is wrong.
        if first < 0.3 or first < 1 - 1 / cost(2):
            return []
        guess = self._text[self._source : self._source + most]
        if len(guess) < most and self._length >= len(guess):  # a loop: the source runs into the guess itself
            guess = (guess * most)[:most]
        base, per_row = cost(1), cost(2) - cost(1)
        expected, alive, count = 1.0, 1.0, 0
        while count < len(guess) and (alive := alive * self._chance(self._length + count)) > per_row:
            expected, count = expected + alive, count + 1
        return list(map(ord, guess[:count])) if expected > _MARGIN * (base + per_row * count) else []
