"""Plan the next pass: whose turn it is, who can join them, whether to add a draft, and in which shape."""

from dataclasses import dataclass

from axllm.device.layout import PassShape
from axllm.runtime.checks import MaskSupport
from axllm.runtime.runner import Runner
from axllm.runtime.slot import same_adapter
from axllm.scheduler.task import DraftCost, Sequence

_LEAST_SAVING = 0.05  # of a shared pass's cost; measurements are no more exact than that
_LONG_TURN = 16  # passes in a row, where a switch uploads an adapter or a recurrent state
_NEWCOMER = 8  # tokens; while one reply is shorter, the others get no drafts
_SPARE_ROW_COST = 0.05  # a wrong guess in a shared pass costs only the gap that it leaves in the cache


@dataclass(slots=True)
class Member:
    sequence: Sequence
    count: int  # of its pending tokens
    draft: list[int]


@dataclass(slots=True)
class Plan:
    shape: PassShape
    members: list[Member]
    rows: int  # that they fill


class Planner:
    def __init__(self, runner: Runner, masks: MaskSupport) -> None:
        self._runner, self._costs, self._masks = runner, runner.costs, masks
        self._passes = self._turn_ends = 0

    def plan(self, ready: list[Sequence], spare_rows: int) -> Plan:
        """The sequence that has waited longest leads the pass, and others join it where that pays.

        `ready` is oldest first. `spare_rows` are cache rows that no pending token needs.
        """
        lead, *others = ready
        if others:
            lead = self._choose_lead(ready)
            others = [x for x in ready if x is not lead and _may_join(x, lead)]
        if lead.task.reads_once:
            return self._whole_texts(lead, others) or self._alone(lead, ready, spare_rows)
        if others and not self._runner.states.in_use and (plan := self._shared(lead, others)):
            self._add_drafts(plan, ready, spare_rows)
            return plan
        return self._alone(lead, ready, spare_rows)

    def is_quicker_afresh(self, sequence: Sequence) -> bool:
        """Whether to read a short prompt whole in the first group, since its cached prefix needs a dearer one."""
        first, slot = self._costs.chunk(0), sequence.live_slot
        if first is None or len(sequence) > first.rows or not len(slot) or sequence.pending < 2:
            return False
        if sequence.prompt.spans or self._runner.states.in_use:  # a picture or a checkpoint would cost more
            return False
        shape, count = self._costs.next_pass(slot.history, sequence.pending)
        if shape.rows > 1 and not self._costs.measured(shape):
            return False  # run it once, to learn what it costs
        on_the_prefix = self._costs.steps(shape, count) * sequence.pending / count
        return self._costs.steps(first, len(sequence), optional=True) < (1 - 2 * _LEAST_SAVING) * on_the_prefix

    def note_turn(self, plan: Plan) -> None:
        """The plan is about to run, so its members go to the back of the line."""
        if self._passes >= self._turn_ends and self._needs_switch(plan.members[0].sequence):
            self._turn_ends = self._passes + _LONG_TURN
        self._passes += 1
        for member in plan.members:
            member.sequence.waiting_since, member.sequence.has_run = self._passes, True

    def _choose_lead(self, ready: list[Sequence]) -> Sequence:
        """Whoever has waited longest. A dear switch waits for the turn to end, unless it is to a newcomer."""
        for sequence in ready:
            if sequence.waiting_since is None:  # just ahead of those that ran last, so newcomers starve nobody
                sequence.waiting_since = self._passes - 1
        # A long prompt may fill up an older one's last pass. If it went first, it would push that one's rows up.
        younger_prompts = [x for x in ready if len(x.live_slot) < len(x.prompt)][1:]
        ready = [x for x in ready if not (x in younger_prompts and self._is_long(x))]
        if self._passes < self._turn_ends:
            ready = [x for x in ready if not x.has_run or not self._needs_switch(x)] or ready
        lead = min(ready, key=_waiting_since)
        if lead.task.reads_once:  # its oldest text leads, so that no other is left half read
            return next(x for x in ready if x.task is lead.task)
        return lead

    def _needs_switch(self, sequence: Sequence) -> bool:
        slot, runner = sequence.live_slot, self._runner
        return not (same_adapter(slot.adapter, runner.adapter) and runner.states.is_loaded(slot))

    def one_long_prompt(self, ready: list[Sequence]) -> list[Sequence]:
        """Long prompts go one after the other. Interleaved, each would need larger groups and all would end late."""
        if len(ready) == 1:
            return ready
        later = [sequence for sequence in ready if self._is_long(sequence)][1:]
        return [sequence for sequence in ready if sequence not in later]

    def _is_long(self, sequence: Sequence) -> bool:
        chunk = self._costs.chunk(len(sequence.live_slot))
        return chunk is not None and (sequence.pending > chunk.rows or sequence.picture_tokens > 0)

    def _next_pass(self, sequence: Sequence) -> tuple[PassShape, int]:
        slot = sequence.live_slot
        if sequence.picture_tokens:
            prefill = self._costs.next_prefill(slot.history, len(slot), sequence.next_piece, sequence.picture_tokens)
            assert prefill, "its rows have been moved down"
            return prefill
        shape, count = self._costs.next_pass(slot.history, sequence.next_piece)
        if shape.rows > 1 and slot.has_gaps and not self._masks.branches:
            return self._costs.decode(slot.history), 1
        return shape, count

    def _alone(self, lead: Sequence, ready: list[Sequence], spare_rows: int) -> Plan:
        if lead.pending == 1 and not lead.picture_tokens:
            decode = self._costs.decode(lead.live_slot.history)
            return self._with_draft(lead, ready, spare_rows) or Plan(decode, [Member(lead, 1, [])], 1)
        shape, count = self._next_pass(lead)
        return Plan(shape, [Member(lead, count, [])], count)

    def _with_draft(self, lead: Sequence, ready: list[Sequence], spare_rows: int) -> Plan | None:
        """A pass for a sequence's one pending token and the guesses after it, if that beats a decode step."""
        slot = lead.live_slot
        chunk = self._costs.chunk(slot.history)
        if chunk is None:
            return None
        most = min(chunk.rows - 1, spare_rows)
        # A recurrent state cannot go back to the first wrong guess, so the right ones are read a second time.
        passes = 2 if self._runner.states.in_use else 1
        draft = _draft(lead, ready, most, lambda rows: passes * self._costs.steps(chunk, rows, optional=True))
        if not draft or (slot.has_gaps and not self._masks.branches):
            return None
        return Plan(chunk, [Member(lead, 1, draft)], 1 + len(draft))

    def _shared(self, lead: Sequence, others: list[Sequence]) -> Plan | None:
        """The pass that saves the most over running its members alone, if any does."""
        alone = {sequence: self._cost_alone(sequence) for sequence in (lead, *others)}
        best, best_saving = None, 0.0
        for shape in self._shapes_to_share(lead, others):
            plan = self._pack(shape, lead, others)
            cost = self._costs.steps(shape, plan.rows, optional=True)
            saving = sum(member.count * alone[member.sequence] for member in plan.members) - cost
            if len(plan.members) > 1 and saving > max(best_saving, _LEAST_SAVING * cost):
                best, best_saving = plan, saving
        return best if best and self._masks.branches else None

    def _whole_texts(self, lead: Sequence, others: list[Sequence]) -> Plan | None:
        """The fullest pass that finishes the lead, if one can.

        Measured costs have no say: decode rounds differently, and a text's vector must not depend on timing.
        """
        slot = lead.live_slot
        if not self._masks.branches and slot.has_gaps:
            return None
        if not self._masks.branches or self._runner.states.in_use:
            others = []
        shapes = [shape for shape in self._shapes_to_share(lead, others) if shape.rows >= lead.pending]
        plans = (self._pack(shape, lead, others) for shape in shapes)
        return max(plans, key=lambda plan: plan.rows, default=None)

    def _shapes_to_share(self, lead: Sequence, others: list[Sequence]) -> list[PassShape]:
        """The prefill passes that just hold the lead, or one more of the others. A long context has hundreds more."""
        histories = {max(x.live_slot.history, lead.live_slot.history) for x in (lead, *others)}
        return sorted({shape for history in histories for shape in self._costs.smallest_chunks(history)})

    def _cost_alone(self, sequence: Sequence) -> float:
        """For each of its next tokens."""
        shape, count = self._next_pass(sequence)
        return min(1.0, self._costs.steps(shape, count, optional=True) / count)

    def _pack(self, shape: PassShape, lead: Sequence, others: list[Sequence]) -> Plan:
        """The lead, then sequences with one token pending, by how long they have waited, then prompts by age."""
        others = [x for x in others if x.live_slot.history <= shape.history]
        decoding = sorted((x for x in others if x.pending == 1), key=_waiting_since)
        prompts = [x for x in others if x.pending > 1]
        if lead.picture_tokens:
            _, count = self._next_pass(lead)
        elif lead.task.reads_once:
            count = lead.pending
        else:
            count = min(lead.pending, max(shape.rows - len(decoding), shape.rows // 2))
        members, free = [Member(lead, count, [])], shape.rows - count
        for sequence in decoding + prompts:
            # The rest of a split text would need a dearer group, one with history.
            least = sequence.pending if sequence.task.reads_once else 1
            if free >= least:
                members.append(Member(sequence, min(sequence.pending, free), []))
                free -= members[-1].count
        return Plan(shape, members, shape.rows - free)

    def _add_drafts(self, plan: Plan, ready: list[Sequence], spare_rows: int) -> None:
        """Share out the rows that the pass has left."""
        decoding = [member for member in plan.members if member.sequence.pending == 1]
        free = min(plan.shape.rows - plan.rows, spare_rows)
        row_cost = self._costs.steps(plan.shape, 2) - self._costs.steps(plan.shape, 1) + _SPARE_ROW_COST
        for member in decoding:
            member.draft = _draft(member.sequence, ready, free // len(decoding), lambda rows: 1 + row_cost * (rows - 1))
            plan.rows += len(member.draft)


def _may_join(sequence: Sequence, lead: Sequence) -> bool:
    """A picture's passes must end at certain places, so it gets to be read only as the lead."""
    return same_adapter(sequence.task.adapter, lead.task.adapter) and not sequence.picture_tokens


def _waiting_since(sequence: Sequence) -> int:
    return sequence.waiting_since or 0


def _draft(sequence: Sequence, ready: list[Sequence], most: int, cost: DraftCost) -> list[int]:
    """Guess up to `most` tokens for a sequence.

    Every right guess is followed by a call of the post model, and the other replies wait for all of those calls.
    A young reply would notice that most, so a draft is never longer than any other reply so far.
    """
    for other in ready:
        if other.task is not sequence.task:
            most = min(most, len(other.tokens) if len(other.tokens) >= _NEWCOMER else 0)
    return sequence.task.draft(sequence, most, cost) if most > 0 else []
