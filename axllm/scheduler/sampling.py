"""From logits to a token. No common path sorts the vocabulary, and each token takes one random number."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from ctypes import c_double, c_float

import numpy as np

from axllm.base.errors import InputError
from axllm.base.options import Options
from axllm.base.tensors import Array
from axllm.device.drivers.library import compiled, pointer
from axllm.runtime.logits import Logits, weigh

NO_TOKEN_LEFT = "No token is left to choose: logit_bias, min_tokens and the schema rule out all."
_FEW = 256
_BLOCK = 1024
_LANES = 1024


def top(scores: Array, count: int) -> Array:
    """The ids of the `count` highest scores, best first. Ties go to the lower id, as with argmax."""
    floor = _floor_of_best(scores, count) if count < len(scores) else -np.inf
    ids = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def _floor_of_best(scores: Array, count: int) -> float:
    """A score that at least `count` reach, and not many more. `count` is at most their number."""
    if count <= _LANES // 4 and len(scores) > 4 * _LANES:
        # One vectorised pass gives each lane's maximum, and the winners can only beat the count-th best of those.
        scores = np.maximum.reduce(scores[: len(scores) // _LANES * _LANES].reshape(-1, _LANES))
    else:
        scores = scores.copy()
    scores.partition(-count)
    return float(scores.item(-count))


def log_softmax(logits: Array) -> Array:
    best = logits.max()
    log_total: float = best + np.log(weigh(logits, best, 1).sum())
    return logits - log_total


def _best_of(scores: Array) -> int:
    best = int(scores.argmax())
    if scores.item(best) == -np.inf:
        raise InputError(NO_TOKEN_LEFT)
    return best


def draw(scores: Array, options: Options, uniform: float) -> int:
    """Temperature, top-k, top-p, then min-p. The best token always survives.

    Candidates stay in the order of their ids. In the order of their scores, rounding would swap near ties.
    """
    if options.top_k > 0 and len(scores) <= _FEW:
        return _draw_by_rank(scores, options, uniform)
    if not 0 < options.top_k < len(scores):
        weights = weigh(scores, scores.item(_best_of(scores)), options.temperature)
        return _draw_by_weight(weights, 1.0, options, uniform)
    ids = np.sort(top(scores, options.top_k))
    if not len(ids):
        raise InputError(NO_TOKEN_LEFT)
    return int(ids[_draw_by_rank(scores[ids], options, uniform)])


def _draw_by_rank(scores: Array, options: Options, uniform: float) -> int:
    """For a shortlist, sorting it all is quickest. One order then serves top-k and top-p."""
    if len(scores) <= _FEW and (in_c := compiled("axllm_draw_by_rank", keeps_gil=True)):
        filters = c_float(options.temperature), c_double(options.top_p), c_float(options.min_p)
        data, top_k = scores.astype(np.float32, copy=False).tobytes(), min(options.top_k, _FEW)
        if (index := in_c(data, len(scores), top_k, *filters, c_double(uniform))) < 0:
            raise InputError(NO_TOKEN_LEFT)
        return index
    order = (-scores).argsort(kind="stable")
    if (best := scores.item(order.item(0))) == -np.inf:
        raise InputError(NO_TOKEN_LEFT)
    weights, count = weigh(scores, best, options.temperature), options.top_k
    if options.top_p < 1:
        sums = _running_sum(weights[order[:count]])
        count = bisect_left(sums.data, options.top_p * sums.item(-1)) + 1  # searchsorted would give up the GIL
    weights.put(order[count:], 0)
    if options.min_p:
        weights[weights < options.min_p] = 0
    return _pick(weights, uniform)


def _draw_by_weight(weights: Array, largest: float, options: Options, uniform: float) -> int:
    if in_c := compiled("axllm_draw", keeps_gil=True):  # each of numpy's scans below gives up the GIL
        weights, room = np.ascontiguousarray(weights, np.float32), np.empty(len(weights), np.int32)
        top_p, least = c_double(options.top_p), c_float(options.min_p * largest)
        return in_c(pointer(weights), len(weights), top_p, least, c_double(uniform), pointer(room))
    if options.top_p == 1 and not options.min_p:
        return _pick(weights, uniform)
    if options.top_p == 1:
        kept = (weights >= options.min_p * largest).nonzero()[0]
    else:
        kept = _nucleus(weights, largest, options.top_p)
        kept = kept[weights[kept] >= options.min_p * largest] if options.min_p else kept
    return int(kept[_pick(weights[kept], uniform)])


def _nucleus(weights: Array, largest: float, top_p: float) -> Array:
    """The indices, ascending, of the fewest largest weights that hold `top_p` of the whole."""
    whole = float(weights.sum())
    # Weights under the second floor cannot add up to the part that is left out, so none of them is needed.
    for floor in (1e-5 * largest, (1 - top_p) * whole / len(weights)):
        kept = (weights >= min(floor, largest)).nonzero()[0]
        values = weights[kept]
        if values.sum() >= top_p * whole:
            break
    falling = np.sort(values)[::-1]
    count = min(int(_running_sum(falling).searchsorted(top_p * whole)) + 1, len(kept))
    inside, tied = values > falling[count - 1], (values == falling[count - 1]).nonzero()[0]
    inside[tied[: count - np.count_nonzero(inside)]] = True
    return kept.compress(inside)


def _running_sum(weights: Array) -> Array:
    return np.add.accumulate(weights.astype(np.float64))


def _pick(weights: Array, uniform: float) -> int:
    """The index at which the running sum passes `uniform` of the total; by blocks, if there are many."""
    blocks = len(weights) > _BLOCK
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)) if blocks else weights
    total = _running_sum(sums)
    target = min(uniform, 1 - 1e-12) * total.item(-1)
    index = bisect_right(total.data, target)
    if not blocks:
        return index
    within = (target - (total[index - 1] if index else 0)) / sums[index]
    return index * _BLOCK + _pick(weights[index * _BLOCK : (index + 1) * _BLOCK], within)


class Sampler:
    """One sequence's penalties and random numbers."""

    def __init__(self, options: Options, prompt: Iterable[int], stop_ids: Collection[int], index: int) -> None:
        self._options, self._stop_ids = options, np.array(list(stop_ids), np.intp)
        self._random = None
        if options.is_random:
            self._random = np.random.default_rng(None if options.seed is None else [options.seed % 2**64, index])
        self._bias = (
            np.array(list(options.logit_bias), np.intp),
            np.array(list(options.logit_bias.values()), np.float32),
        )
        self._penalises = options.repetition_penalty != 1 or options.frequency_penalty or options.presence_penalty
        least_penalty = min(options.repetition_penalty - 1, options.frequency_penalty, options.presence_penalty)
        self._may_raise = least_penalty < 0 or bool(options.logit_bias)
        # Each distinct token so far, with the number of times that the reply has it.
        seen = list(dict.fromkeys(prompt)) if options.repetition_penalty != 1 else []
        self._places = {token: place for place, token in enumerate(seen)}
        self._seen, self._counts = np.array(seen, np.intp), np.zeros(len(seen), np.float32)

    def fork(self) -> "Sampler":
        twin = copy.copy(self)
        twin._places, twin._counts = dict(self._places), self._counts.copy()
        return twin

    def note(self, token: int) -> None:
        if self._penalises:
            if self._places.setdefault(token, len(self._seen)) == len(self._seen):
                self._seen, self._counts = (np.append(self._seen, token), np.append(self._counts, np.float32(0)))
            self._counts[self._places[token]] += 1

    def adjust(self, scores: Array, reply: list[int], may_hold_back_end: bool) -> None:
        """Apply penalties, bias and the ban on ending, in place."""
        options = self._options
        if options.repetition_penalty != 1:
            ids = reply[-options.penalty_window :] if options.penalty_window else self._seen
            values, penalty = scores[ids], np.float32(options.repetition_penalty)
            scores[ids] = np.where(values > 0, values / penalty, values * penalty)
        if options.frequency_penalty or options.presence_penalty:
            scores[self._seen] -= options.frequency_penalty * self._counts + options.presence_penalty * (
                self._counts > 0
            )
        if options.logit_bias:
            scores[self._bias[0]] += self._bias[1]
        if len(reply) < options.min_tokens and may_hold_back_end:
            scores[self._stop_ids] = -np.inf

    def choose(self, scores: Array) -> int:
        return draw(scores, self._options, self._random.random()) if self._random else _best_of(scores)

    def choose_quickly(self, logits: Logits, reply: list[int]) -> int | None:
        """What `adjust` and `choose` would give, from a shortlist of tokens. None if it takes all the scores."""
        options, changed = self._options, self._changed(reply)
        if not self._random and changed is None:
            return logits.best
        has_top_k = bool(self._random) and 0 < options.top_k < len(logits)
        weighs_all = bool(self._random) and not has_top_k
        ids = logits.shortlist(options.top_k if has_top_k else 1, changed, self._may_raise or weighs_all)
        if ids is None:
            return None
        scores = logits.of(ids)
        if changed is not None:
            by_id = np.empty(len(logits), np.float32)  # only these places are ever touched
            by_id[changed] = 0
            by_id[ids] = scores
            self.adjust(by_id, reply, may_hold_back_end=True)
            scores = by_id[ids]
        if has_top_k or not self._random:
            return int(ids.item(self.choose(scores)))
        best = _best_of(scores)
        weights, reference = logits.weights(scores.item(best), options.temperature)
        if changed is not None:
            weights[ids] = weigh(scores, reference, options.temperature)
        return _draw_by_weight(weights, weights.item(ids[best]), options, self._random.random())

    def _changed(self, reply: list[int]) -> Array | None:
        """The ids whose scores `adjust` may change, if there are any."""
        holds_back_end = len(reply) < self._options.min_tokens
        if not (self._penalises or self._options.logit_bias or holds_back_end):
            return None
        return np.concatenate((self._seen, self._bias[0], self._stop_ids))
