"""One choice while it is being generated: its tokens, its text, and when it ends."""

import copy
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from axllm.base.results import Choice, Chunk, Logprob
from axllm.base.tensors import Array
from axllm.runtime.logits import Logits
from axllm.scheduler.sampling import Sampler, log_softmax, top
from axllm.scheduler.task import Request

if TYPE_CHECKING:
    from axllm.chat.reply_parser import Parts, ReplyStream

_LONGEST = 512  # tokens in one round of a loop
_ROUNDS = 3
_SPAN = 128  # tokens; rules, tables and refrains repeat on purpose, but rarely exactly and for this long


def is_runaway(reply: str) -> bool:
    """Whether a reply ends in a loop. Its tokens are given as characters, so that str.rfind does the searching."""
    tail = reply[-_SPAN // 2 :]  # in a loop, it also stands one period earlier
    at = tail_start = len(reply) - len(tail)
    while (at := reply.rfind(tail, max(0, tail_start - _LONGEST), at + len(tail) - 1)) >= 0:
        period = tail_start - at
        span = max(_SPAN, _ROUNDS * period)
        if span <= len(reply) and reply.endswith(reply[-span:-period]):
            return True
    return False


class ChoiceWriter:
    def __init__(self, request: Request, index: int) -> None:
        options = request.options
        self._request, self.index = request, index
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.constraint = request.constraint and request.constraint.fork()
        self._scored = options.logprobs is not None or options.width > 1 or bool(options.beam_width)
        size = request.tokenizer.size
        scored = (token for token in request.prompt.ids if 0 <= token < size)  # padding ids and rows have no logit
        self._sampler = Sampler(options, scored, request.stop_ids, index)
        self._stream = self._new_stream()
        self._characters = ""  # one for each token, if there is a runaway guard
        self._thought_left = options.thinking_budget  # tokens; None is any number
        self._thought_ending: tuple[int, ...] | None = None  # the rest of the closing tag, once the budget is spent
        self._parts: list[Parts] = []  # these three have one item for each token
        self._scores: list[float] = []
        self._logprobs: list[Logprob] = []

    def _new_stream(self) -> "ReplyStream":
        from axllm.chat.reply_parser import ReplyStream  # late, so that a load does not wait for it

        request, options = self._request, self._request.options
        template_space = request.reply_format.leading_space and not options.constrained  # a grammar's space is content
        return ReplyStream(
            options.stop,
            request.reply_format,
            options.tools if options.tools and options.may_call_tools else (),
            chat=request.chat,
            thinking=request.in_thought,
            strip_space=request.chat and (request.tokenizer.strips_first_space or template_space),
            parallel=options.parallel_tool_calls and request.reply_format.parallel,
            enforced=options.constrained,
            required=options.must_call_tool,
            knows_thoughts=request.in_thought or request.reply_format.end_think in request.tokenizer.controls,
            checked=True,
        )

    @property
    def may_be_forced(self) -> bool:
        return self.constraint is not None or self._request.options.thinking_budget is not None

    @property
    def cumulative(self) -> float:
        return sum(self._scores, 0.0)

    def fork(self) -> "ChoiceWriter":
        twin = copy.copy(self)
        twin.tokens, twin._parts = [*self.tokens], [*self._parts]
        twin._scores, twin._logprobs = [*self._scores], [*self._logprobs]
        twin._sampler, twin._stream = self._sampler.fork(), copy.deepcopy(self._stream)
        twin.constraint = self.constraint and self.constraint.fork()
        return twin

    def rewind(self, count: int) -> None:
        """Go back to after so many tokens, in order to be cancelled there."""
        if count >= len(self.tokens):
            return
        del self.tokens[count:], self._parts[count:], self._scores[count:], self._logprobs[count:]
        self.finish_reason = None
        self._stream = self._new_stream()  # again with the text that it was holding back then
        for length, token in enumerate(self.tokens, 1):
            self._stream.push(self._bytes(token), may_stop=length >= self._request.options.min_tokens, last=False)

    def restrict(self, scores: Array) -> None:
        """Apply penalties and the grammar, in place. A grammar of the whole answer alone decides when it ends."""
        self._sampler.adjust(scores, self.tokens, may_hold_back_end=not self._request.options.constrained)
        if self.constraint:
            self.constraint.mask(scores)
        if ending := self._ending_of_thought():
            scores[:] = -np.inf
            scores[ending[0]] = 0

    def accept_forced(self) -> Iterator[Chunk]:
        """Take the tokens that are no choice. They need no logits, unless the caller wants their probabilities."""
        while not self._scored and not self.finish_reason and (forced := self.forced()):
            for token in forced:
                if not self.finish_reason:
                    yield self.accept(token, None)

    def forced(self) -> list[int]:
        """The tokens that must come next, whatever the model would say."""
        if ending := self._ending_of_thought():
            return list(ending)
        if self.constraint is None:
            return []
        bias = self._request.options.logit_bias  # a banned token is left for `sample`, which reports the conflict
        return list(takewhile(lambda token: bias.get(token) != -np.inf, self.constraint.forced()))

    def _ending_of_thought(self) -> tuple[int, ...]:
        if self._thought_ending is None and self._thought_left == 0 and self._stream.thinking:
            self._thought_ending = tuple(self._request.tokenizer.encode(self._request.reply_format.end_think))
        return self._thought_ending or ()

    def sample(self, logits: Logits) -> Chunk:
        """Draw the next token."""
        needs_all_scores = self._scored or self.constraint
        token = None if needs_all_scores else self._sampler.choose_quickly(logits, self.tokens)
        if token is not None:
            return self.accept(token, None)
        scores = logits.dense()
        logprobs = log_softmax(scores) if self._scored else None
        self.restrict(scores)
        return self.accept(self._sampler.choose(scores), logprobs)

    def accept(self, token: int, logprobs: Array | None) -> Chunk:
        request, options = self._request, self._request.options
        self.tokens.append(token)
        self._sampler.note(token)
        if self._thought_ending:
            self._thought_ending = self._thought_ending[1:]
        elif self._thought_left and self._stream.thinking:
            self._thought_left -= 1
        is_end = token in request.stop_ids
        ends = is_end and not (options.ignore_eos and not options.constrained)
        if self.constraint:
            self.constraint.note(token)
        if self.constraint and self.constraint.complete:
            self.constraint = None
            ends = ends or options.constrained  # no need for a pass that can only yield the end token
        if options.stop and len(self.tokens) >= options.min_tokens:  # special tokens add no text to match
            ends = ends or request.tokenizer.silent_name(token) in options.stop
        reason = "stop" if ends else "length" if len(self.tokens) >= request.max_tokens else None
        if options.runaway_guard and not reason:
            self._characters += chr(token)
            reason = "runaway" if len(self.tokens) >= options.min_tokens and is_runaway(self._characters) else None
        chunk = self._emit(self._bytes(token), reason)
        if request.call_grammar and not (self.constraint or self.finish_reason) and (head := self._stream.call_head()):
            self.constraint = request.call_grammar.after(head)
        if logprobs is not None:
            self._scores.append(float(logprobs[token]))
            if options.logprobs is not None:
                best = top(logprobs, options.logprobs).tolist() if options.logprobs else []
                others = [self._logprob(other, logprobs, []) for other in best]
                chunk.logprobs = [self._logprob(token, logprobs, others)]
                self._logprobs += chunk.logprobs
        return chunk

    def cancel(self, reason: str) -> Chunk:
        return self._emit(b"", reason)

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._request.stop_ids else self._request.tokenizer.token_bytes(token)

    def _emit(self, data: bytes, reason: str | None) -> Chunk:
        may_stop = len(self.tokens) >= self._request.options.min_tokens
        parts = self._stream.push(data, may_stop=may_stop, last=reason is not None, cut=reason != "stop")
        self._parts.append(parts)
        reason = "stop" if self._stream.stopped else reason
        if reason == "stop" and any(part.tool_calls for part in self._parts):
            reason = "tool_calls"
        if reason == "stop":
            self._check_answer()
        self.finish_reason = reason
        return Chunk(self.index, parts.text, parts.reasoning, parts.tool_calls, reason)

    def _check_answer(self) -> None:
        """A grammar may leave some of a schema out, so no reply ends well before it has passed the whole."""
        options = self._request.options
        if options.json_schema is not None and not options.must_call_tool:
            from axllm.grammar.validation import check_reply

            check_reply(options.json_schema, "".join(part.text for part in self._parts))

    def _logprob(self, token: int, logprobs: Array, others: list[Logprob]) -> Logprob:
        data = self._request.tokenizer.token_bytes(token)
        return Logprob(token, data.decode(errors="replace"), float(logprobs[token]), list(data), others)

    def _stop_text(self, text: str) -> str | None:
        """The stop string that has ended the reply: the first that was written after the answer's `text`."""
        request, stops = self._request, self._request.options.stop
        if not stops or self.finish_reason != "stop":
            return None
        if not self._stream.stopped:
            name = request.tokenizer.silent_name(self.tokens[-1])
            return name if name in stops else None
        written = b"".join(map(self._bytes, self.tokens)).decode(errors="replace")
        if any(part.reasoning for part in self._parts):
            written = written.partition(request.reply_format.end_think)[2].lstrip()
        rest = written[max(written.find(text), 0) + len(text) :]
        return min((stop for stop in stops if stop in rest), key=rest.index, default=None)

    def choice(self, index: int) -> Choice:
        thought = max((count for count, part in enumerate(self._parts, 1) if part.reasoning), default=0)
        text = "".join(part.text for part in self._parts)
        return Choice(
            index=index,
            text=text,
            reasoning="".join(part.reasoning for part in self._parts),
            tool_calls=[call for part in self._parts for call in part.tool_calls],
            token_ids=self.tokens,
            finish_reason=self.finish_reason or "cancelled",
            logprobs=None if self._request.options.logprobs is None else self._logprobs,
            cumulative_logprob=self.cumulative if self._scored else None,
            reasoning_tokens=min(thought, len(self.tokens)),  # cancelling adds a part without a token
            stop_text=self._stop_text(text),
        )
