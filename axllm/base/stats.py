"""A reply's statistics. Each step only adds to a few sums."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not computed
    completion_tokens: int  # of all choices, the end-of-text token included


@dataclass(frozen=True)
class Stats:
    """Times are in seconds. They leave out `queue_time`, and any wait for the stream's reader.

    `device_time` and `host_time` are this reply's share of the work, so they add up over replies.
    """

    time_to_first_token: float
    time_per_output_token: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    tokens_per_second: float  # end to end
    tokens_per_pass: float  # after the first token; above 1 with drafts or branches
    total_time: float
    device_time: float
    host_time: float
    prefill_passes: int
    decode_passes: int
    drafted_tokens: int
    accepted_tokens: int
    cached_in_context: int
    cached_in_memory: int
    cached_on_disk: int
    finish_reason: str | None
    queue_time: float = 0.0  # before its first pass
    encoder_time: float = 0.0  # for pictures; a part of the time to the first token


class _FirstToken(NamedTuple):
    time: float
    tokens: int
    passes: int


def ratio(amount: float, per: float) -> float:
    return amount / per if per > 0 else 0.0


class Meter:
    """The sums that one request's `Usage` and `Stats` come from."""

    def __init__(self, setup_time: float) -> None:
        self.tokens = self.drafted = self.accepted = 0
        self.encoder_time = 0.0
        self._cached: Counter[str] | None = None
        self.waited_before = 0.0  # seconds in a queue of the caller's, as for its model to load
        self._enqueued = 0.0
        self._queue_time: float | None = None  # None while it is in the queue
        self._total_time = self._host_time = setup_time
        self._device_time = 0.0
        self._prefill_passes = self._decode_passes = 0
        self._first: _FirstToken | None = None

    def enqueue(self) -> None:
        self._enqueued = perf_counter() - self.waited_before

    def admit(self, cached: Counter[str]) -> None:
        """Only the first time counts: later, it finds rows that it has computed itself."""
        if self._cached is None:
            self._cached = cached

    def count_pass(self, rows: int) -> None:
        if rows > 1:
            self._prefill_passes += 1
        else:
            self._decode_passes += 1

    def work(self, began: float, seconds: float, device_seconds: float, shared_by: int) -> None:
        """A step that was for this request, among `shared_by`."""
        if self._queue_time is None:
            self._queue_time = max(0.0, began - self._enqueued)
        self._total_time += seconds
        self._device_time += device_seconds / shared_by
        self._host_time += (seconds - device_seconds) / shared_by
        if self.tokens and not self._first:
            self._first = _FirstToken(self._total_time, self.tokens, self._prefill_passes + self._decode_passes)

    def wait(self, seconds: float) -> None:
        """A step that was for others."""
        if self._queue_time is not None:
            self._total_time += seconds

    def usage(self, prompt_tokens: int) -> Usage:
        return Usage(prompt_tokens, self._cached.total() if self._cached else 0, self.tokens)

    def stats(self, prompt_tokens: int, finish_reason: str | None) -> Stats:
        total, passes = self._total_time, self._prefill_passes + self._decode_passes
        cached = self._cached or Counter()
        first = self._first or _FirstToken(total, self.tokens, passes)
        later_tokens = max(0, self.tokens - first.tokens)
        return Stats(
            time_to_first_token=first.time,
            time_per_output_token=ratio(total - first.time, later_tokens),
            prefill_tokens_per_second=ratio(prompt_tokens - cached.total(), first.time if self._first else 0),
            decode_tokens_per_second=ratio(later_tokens, total - first.time),
            tokens_per_second=ratio(self.tokens, total),
            tokens_per_pass=ratio(later_tokens, passes - first.passes),
            total_time=total,
            device_time=self._device_time,
            host_time=self._host_time,
            prefill_passes=self._prefill_passes,
            decode_passes=self._decode_passes,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            cached_in_context=cached["context"],
            cached_in_memory=cached["memory"],
            cached_on_disk=cached["disk"],
            finish_reason=finish_reason,
            queue_time=self._queue_time or 0.0,
            encoder_time=self.encoder_time,
        )


_SUMMED = (
    *("queue_time", "device_time", "host_time", "encoder_time", "prefill_passes", "decode_passes"),
    *("drafted_tokens", "accepted_tokens", "cached_in_context", "cached_in_memory", "cached_on_disk"),
)


def stats_of_rounds(rounds: Sequence[Stats], usage: Usage, function_time: float, finish_reason: str) -> Stats:
    """For a turn with calls. The functions' time is a part of the total, and not of the model's own speeds."""
    total_time = sum(x.total_time for x in rounds) + function_time
    prefill_time = sum(x.time_to_first_token for x in rounds)
    prefilled = sum(x.prefill_tokens_per_second * x.time_to_first_token for x in rounds)
    decode_time = sum(x.total_time - x.time_to_first_token for x in rounds)
    decoded = [x.decode_tokens_per_second * (x.total_time - x.time_to_first_token) for x in rounds]
    passes = sum(ratio(tokens, x.tokens_per_pass) for tokens, x in zip(decoded, rounds, strict=True))
    return replace(
        rounds[0],  # for its time to the first token
        **{name: sum(getattr(x, name) for x in rounds) for name in _SUMMED},
        total_time=total_time,
        tokens_per_second=ratio(usage.completion_tokens, total_time),
        prefill_tokens_per_second=ratio(prefilled, prefill_time),
        decode_tokens_per_second=ratio(sum(decoded), decode_time),
        time_per_output_token=ratio(decode_time, sum(decoded)),
        tokens_per_pass=ratio(sum(decoded), passes),
        finish_reason=finish_reason,
    )


def log_fields(usage: Usage, stats: Stats) -> dict[str, object]:
    """What the log says about a reply: counts and times, and none of its text."""
    return {
        "finish_reason": stats.finish_reason,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "cached_in_memory": stats.cached_in_memory or None,
        "cached_on_disk": stats.cached_on_disk or None,
        "queue_seconds": stats.queue_time,
        "first_token_seconds": stats.queue_time + stats.time_to_first_token,
    }


class Totals:
    """Sums over many replies, in constant memory."""

    KEYS = (
        *("prompt_tokens", "cached_tokens", "completion_tokens", "drafted_tokens", "accepted_tokens"),
        *("prefill_passes", "decode_passes", "queue_time", "time_to_first_token", "device_time", "host_time"),
        "encoder_time",
    )

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()

    def add(self, usage: Usage, stats: Stats) -> None:
        values = vars(usage) | vars(stats)
        self.sums.update({key: values[key] for key in self.KEYS})


def percentiles(stats: Sequence[Stats], names: Iterable[str]) -> dict[str, dict[str, float]]:
    table = {name: np.percentile([getattr(one, name) for one in stats], (50, 90, 99)).tolist() for name in names}
    return {name: dict(zip(("median", "p90", "p99"), values, strict=True)) for name, values in table.items()}
