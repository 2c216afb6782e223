"""Where the running sequences' rows lie: making room for them, and keeping them low enough for small groups."""

from collections.abc import Iterable

from axllm.cache.kv import KVCache
from axllm.decoding.task import Sequence
from axllm.runtime.mask_checks import MaskSupport
from axllm.runtime.rows import count_rows, find_free_rows
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Slot


def slots_of(sequences: Iterable[Sequence]) -> list[Slot]:
    return [sequence.slot for sequence in sequences if sequence.slot is not None]


class Placement:
    """A waiting sequence has begun, but is not running now. It keeps its rows until a running one needs them."""

    def __init__(self, runner: Runner, cache: KVCache, masks: MaskSupport) -> None:
        self._costs, self._limit = runner.costs, runner.layout.limit
        self._cache, self._masks = cache, masks
        self._may_share = not runner.states.in_use
        self._wasted_steps = 0.0  # since the last compaction, because rows lay higher than they had to

    def allocate(self, count: int, running: list[Sequence], waiting: list[Sequence]) -> int:
        """The first of `count` new cache rows. Where they run out, the youngest waiting sequences lose theirs."""
        for sequence in reversed(waiting):
            if sequence.slot is None:
                continue
            if self._masks.gaps and count_rows(slots_of(running + waiting), self._limit) + count <= self._limit:
                break
            self.release([sequence])
        return self._cache.allocate(count, slots_of(running), slots_of(waiting))

    def release(self, sequences: Iterable[Sequence]) -> None:
        """Their rows stay in the cache while there is room, so they may find them again."""
        for sequence in sequences:
            if sequence.slot is not None:
                self._cache.retain(sequence.slot, len(sequence.slot))
                sequence.slot = None

    def compact_if_it_pays(self, running: list[Sequence], waiting: list[Sequence]) -> None:
        prompts = [sequence for sequence in running if sequence.pending > 1]
        if prompts and self._pays_for_prompt(prompts[0], running, waiting):
            self._compact(prompts[:1], running + waiting)
        elif len(running) > 1 and self._may_share and self._pays_for_sharing(running, waiting):
            self._compact(running, running + waiting)

    def lower_pictures(self, ready: list[Sequence], running: list[Sequence], waiting: list[Sequence]) -> None:
        """A picture that decode cannot read must have a prefill group that sees its sequence's rows."""
        for sequence in ready:
            slot = sequence.live_slot
            if not (sequence.picture_tokens and slot.has_gaps):
                continue
            if slot.history > self._costs.last_prefill_start or not self._masks.branches:
                self._compact([sequence], running + waiting)

    def _compact(self, low: list[Sequence], live: list[Sequence]) -> None:
        if self._masks.gaps:  # else the others are about to lose their rows anyway
            self._cache.compact(slots_of(low), slots_of(sequence for sequence in live if sequence not in low))
            self._wasted_steps = 0.0

    def _pays_for_prompt(self, sequence: Sequence, running: list[Sequence], waiting: list[Sequence]) -> bool:
        """Above the others' rows a prompt needs larger groups, or must even be read one token at a time."""
        slot, pending = sequence.live_slot, sequence.pending
        live = slots_of(running + waiting)
        chunk = self._costs.chunk(0)
        if chunk is None:
            return False
        first_row = find_free_rows(live, self._limit, min(pending, chunk.rows))
        if first_row is None or (first_row == len(slot) and not slot.has_gaps):
            return False
        at_the_start = self._costs.prompt(len(slot), pending, len(slot))
        where_it_is = self._costs.prompt(slot.history, pending, first_row)
        if slot.has_gaps and where_it_is < pending and not self._masks.branches:
            where_it_is = pending
        moves = 2 if len(running) > 1 else 1  # the others may have to come down again afterwards
        return where_it_is - at_the_start > moves * self._move_cost(live)

    def _pays_for_sharing(self, running: list[Sequence], waiting: list[Sequence]) -> bool:
        """Finished sequences leave gaps. Nobody knows how long the others go on, so compact once it would have paid."""
        slots = slots_of(running)
        history, packed = max(slot.history for slot in slots), count_rows(slots, self._limit)
        waste = self._costs.one_token_each(history, len(slots)) - self._costs.one_token_each(packed, len(slots))
        self._wasted_steps = self._wasted_steps + waste if waste > 0 else 0.0
        return self._wasted_steps > self._move_cost(slots_of(running + waiting)) and self._masks.branches

    def _move_cost(self, live: list[Slot]) -> float:
        return self._costs.move(max(slot.history for slot in live))
