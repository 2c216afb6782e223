"""Which sequences run now, and where their rows lie in the cache. The oldest always may run, so none starves."""

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from axllm.base.tensors import Array
from axllm.cache.disk import LEAST_GAIN
from axllm.cache.kv import KVCache
from axllm.runtime.checks import MaskSupport
from axllm.runtime.runner import Runner, count_rows, find_free_rows
from axllm.runtime.slot import Slot, common_prefix, same_adapter
from axllm.scheduler.task import AnyTask, Sequence

_HEADROOM = 32  # tokens that each sequence must be able to grow by, before one more may begin
_SHORT = 64  # tokens, prompt and reply together, of a request that does not wait for long ones


class Admitted:
    """The running sequences. Their rows and their pending tokens fit in the cache together."""

    def __init__(self, runner: Runner) -> None:
        self.sequences: list[Sequence] = []
        self.newcomers: list[Sequence] = []  # those of them that have only just got a slot
        self.tasks: list[AnyTask] = []  # theirs
        self.rows = 0  # held and pending
        self.fills_prefill_groups = False  # the rows of one more would lie past what any prefill group sees
        self._runner = runner
        self._marked = 0  # how many of the sequences have their rows in `_held`

    def add(self, sequence: Sequence, slot: Slot, rows: int) -> None:
        """`rows` is how many it needs beyond the others'."""
        self.rows += rows
        self.sequences.append(sequence)
        if sequence.task not in self.tasks:
            self.tasks.append(sequence.task)
        if sequence.slot is None:
            sequence.slot = slot
            self.newcomers.append(sequence)

    def shared_rows(self, sequence: Sequence, slot: Slot) -> int:
        """How many of the slot's rows are counted already."""
        if self._runner.states.in_use:  # going back to a snapshot means computing shared rows again
            return 0
        for other in self.sequences[self._marked :]:
            self._held[self._kept_rows(other, other.live_slot)] = True
        self._marked = len(self.sequences)
        return int(np.count_nonzero(self._held[self._kept_rows(sequence, slot)]))

    @cached_property
    def _held(self) -> Array:
        return np.zeros(self._runner.layout.limit, bool)

    def _kept_rows(self, sequence: Sequence, slot: Slot) -> Array | slice:
        """With a picture still to read, a slot is about to be rewound to where a prefill pass can begin."""
        is_rewound = slot.length < sequence.prompt.prefill_until
        return slot.rows[: self._runner.costs.last_prefill_start] if is_rewound else slot.row_index


class Admission:
    def __init__(self, runner: Runner, cache: KVCache, masks: MaskSupport, parallel: int) -> None:
        self._costs, self._limit = runner.costs, runner.layout.limit
        self._runner, self._cache, self._masks, self._parallel = runner, cache, masks, parallel
        self._recurrent = runner.states.in_use
        # For a sequence that waits: by the other task's number and its own length
        self._common_prompts: WeakKeyDictionary[Sequence, dict[tuple[int, int], int]] = WeakKeyDictionary()
        self._widest_chunk = max(self._costs.chunks(0), key=lambda shape: shape.history, default=None)
        if self._recurrent:  # each that waits for its turn takes a snapshot, and half are left for checkpoints
            self._parallel = min(parallel, 1 + runner.states.capacity // 2)

    def choose(self, tasks: Iterable[AnyTask]) -> Admitted:
        admitted = Admitted(self._runner)
        in_progress = refused = 0
        for task in tasks:
            runs = False
            for sequence in task.sequences:
                if sequence.wants_pass:
                    runs |= self._admit(sequence, admitted)
            in_progress += runs
            refused += not runs
            if self._parallel in (in_progress, refused):  # the second bounds the work on a long queue
                break
        return admitted

    def _admit(self, sequence: Sequence, admitted: Admitted) -> bool:
        """Returns whether the sequence runs now, or will as soon as another has computed its prefix."""
        if admitted.sequences and not self._masks.gaps:
            return False
        if sequence.task.reads_once:
            return self._admit_text(sequence, admitted)
        if admitted.fills_prefill_groups and not _is_short(sequence):
            return False
        slot = sequence.slot
        if slot is None:
            if self._surely_lacks_room(sequence, admitted):
                return False
            slot = self._match(sequence)
            if self._follows_another(sequence, slot, admitted):
                return True
        rows = len(sequence)
        if admitted.sequences:
            rows -= admitted.shared_rows(sequence, slot)
            if not self._has_room(sequence, admitted.rows + rows, admitted):
                return False
        admitted.add(sequence, slot, rows)
        return True

    def _admit_text(self, sequence: Sequence, admitted: Admitted) -> bool:
        """A text that is read once shares no rows and does not grow, so it only has to fit."""
        fits = admitted.rows + len(sequence) <= self._limit
        if fits:
            slot = self._runner.new_slot(sequence.task.adapter) if sequence.slot is None else sequence.slot
            admitted.add(sequence, slot, len(sequence))
        return fits

    def _surely_lacks_room(self, sequence: Sequence, admitted: Admitted) -> bool:
        """Whether it would not fit even if it shared all that it can. That spares a full cache a search every step."""
        shared = 0
        for other in admitted.sequences:
            common = self._common_prompt(sequence, other)
            if common > len(other.live_slot):
                return False  # the other has yet to compute their common prefix, so this one may wait for it
            shared = max(shared, common if common < len(other.prompt) else len(other))
        least_rows = admitted.rows + len(sequence) - (0 if self._recurrent else shared)
        return bool(admitted.sequences) and not self._has_room(sequence, least_rows, admitted)

    def _common_prompt(self, sequence: Sequence, other: Sequence) -> int:
        """How many tokens of the other's prompt the sequence could take over."""
        known = self._common_prompts.setdefault(sequence, {})
        key = other.task.number, len(sequence)
        if key not in known:
            can_share = same_adapter(other.task.adapter, sequence.task.adapter)
            known[key] = common_prefix(other.prompt.keys, sequence.keys[:-1]) if can_share else 0
        return known[key]

    def _match(self, sequence: Sequence) -> Slot:
        """What the device already holds of a sequence. Its last token is run again, for the logits."""
        slot = self._cache.match(sequence.keys, sequence.task.adapter, self._runner.states.live_slots())
        knows_logits = slot.prompt_logits is not None and slot.prompt_logits.length == len(sequence)
        wants_logits = sequence.task.keeps_prompt_logits and not sequence.task.meter.tokens  # not a reply that resumes
        if not (sequence.task.works_ahead or (knows_logits and wants_logits)):
            slot.truncate(len(sequence) - 1)
        return slot

    def _follows_another(self, sequence: Sequence, slot: Slot, admitted: Admitted) -> bool:
        """Whether to wait, because an older sequence is about to compute more of this one's prompt.

        A sequence begins to wait only if that saves it `LEAST_GAIN` tokens. Once it waits, it waits for all of them.
        """
        for other in admitted.sequences:
            common = min(self._common_prompt(sequence, other), len(sequence.prompt))
            if common >= len(slot) + LEAST_GAIN or common >= sequence.awaited_prefix > len(slot):
                sequence.awaited_prefix = common
                if self._recurrent:
                    other.checkpoints.add(common)
                return True
        return False

    def _has_room(self, sequence: Sequence, rows: int, admitted: Admitted) -> bool:
        """`rows` is what the cache would have to hold with this sequence too."""
        if self._would_end_sharing(rows, admitted):
            admitted.fills_prefill_groups = True
            if not _is_short(sequence) or any(map(_is_short, admitted.sequences)):
                return False
        if sequence.slot is None:  # a newcomer leaves room to grow, or it would soon lose its rows again
            rows += sum(min(_HEADROOM, x.task.remaining(x)) for x in (*admitted.sequences, sequence))
        return rows <= self._limit

    def _would_end_sharing(self, rows: int, admitted: Admitted) -> bool:
        """A shared pass sees only the rows of a prefill group. Past them, everybody would have to take turns."""
        widest, count = self._widest_chunk, len(admitted.sequences)
        if widest is None or self._recurrent or rows <= widest.history:
            return False
        if admitted.fills_prefill_groups:
            return True
        if admitted.rows > widest.history:
            return False
        sharing_pays = self._costs.one_token_each(widest.history, count) < count
        return sharing_pays and self._masks.branches


def _is_short(sequence: Sequence) -> bool:
    return len(sequence) + sequence.task.remaining(sequence) <= _SHORT


def slots_of(sequences: Iterable[Sequence]) -> list[Slot]:
    return [sequence.slot for sequence in sequences if sequence.slot is not None]


class Placement:
    """Finds rows for each pass, and moves rows down where that makes passes cheaper.

    A waiting sequence has begun, but is not running now. It keeps its rows until a running one needs them.
    """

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
        return self._cache.allocate(count, slots_of(running), slots_of(waiting) if waiting else ())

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
            if not (sequence.picture_tokens and sequence.live_slot.has_gaps):
                continue
            if sequence.live_slot.history > self._costs.last_prefill_start or not self._masks.branches:
                self._compact([sequence], running + waiting)

    def _compact(self, low: list[Sequence], live: list[Sequence]) -> None:
        if self._masks.gaps:  # without gaps, only one sequence keeps its rows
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
