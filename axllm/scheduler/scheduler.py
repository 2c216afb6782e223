"""The scheduler and its thread. Prompts, decode steps, drafts and beams of all requests go through one `step`."""

import os
import signal
import threading
from collections.abc import Callable, Collection
from queue import SimpleQueue
from time import perf_counter

from axllm.base.errors import AxllmError, DeviceError
from axllm.cache.kv import WORTH_KEEPING, KVCache
from axllm.device.drivers.process import inside_driver, release_postponed
from axllm.runtime.checks import MaskSupport
from axllm.runtime.runner import CorruptCacheError, Runner
from axllm.runtime.slot import common_prefix
from axllm.scheduler.admission import Admission, Admitted, Placement, slots_of
from axllm.scheduler.planner import Member, Plan, Planner
from axllm.scheduler.task import AnyTask, Ended, Output, Sequence

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class Worker:
    """The thread that owns the device. Its methods are safe in any thread, in a signal handler and in a finalizer.

    Python raises KeyboardInterrupt only in the main thread, so here no step is ever cut short.
    """

    def __init__(self, scheduler: "Scheduler", release_device: Callable[[], None]) -> None:
        self._scheduler, self._release_device = scheduler, release_device
        self._inbox: SimpleQueue[Collection[AnyTask]] = SimpleQueue()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="axllm-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def refuse_forked_child(self) -> None:
        if self.in_forked_child:
            raise AxllmError(
                "This model was loaded before the process forked, and only the parent can use it. "
                "Load it in the child instead, or start the child with multiprocessing's 'spawn' method."
            )

    def check_usable(self) -> None:
        self.refuse_forked_child()
        if self._closed:
            raise AxllmError("This model is closed.")

    def submit(self, tasks: Collection[AnyTask]) -> None:
        """Tasks that are submitted together are planned together. Each is sent `Ended`, unless this raises."""
        self.check_usable()
        for task in tasks:
            task.meter.enqueue()
        self._inbox.put(tasks)
        self.check_usable()  # it may have closed meanwhile, and then nobody looks into the inbox

    def wake(self) -> None:
        """A task that was waiting for its caller may go on."""
        self._inbox.put(())

    def close(self) -> None:
        """Wait for the pass in progress, fail what is unfinished, and release the device."""
        if self.in_forked_child:
            return  # the device is the parent's
        self._closed = True
        self.wake()
        # A finalizer can run in our own thread, or in one that holds a device which we need in order to stop.
        if self._thread.is_alive() and threading.current_thread() is not self._thread and not inside_driver():
            self._thread.join()

    def _run(self) -> None:
        # So that the kernel gives these to the main thread, which then wakes up to handle them.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            while not self._closed:
                with release_postponed():
                    worked = self._scheduler.step()
                if not worked:
                    self._accept_next()
                while not self._inbox.empty() and not self._closed:
                    self._accept_next()
        finally:
            self._closed = True
            self._shut_down()

    def _accept_next(self) -> None:
        for task in self._inbox.get():
            self._scheduler.add(task)

    def _shut_down(self) -> None:
        unstarted: list[AnyTask] = []
        while not self._inbox.empty():
            unstarted += self._inbox.get()
        try:
            self._release_device()
        finally:
            self._scheduler.end_all("This model was closed during the request.", unstarted)


class Scheduler:
    """Used by one thread only: the worker's."""

    def __init__(self, runner: Runner, cache: KVCache, parallel: int) -> None:
        self.masks = MaskSupport(runner)
        self._runner, self._cache = runner, cache
        self._admission = Admission(runner, cache, self.masks, parallel)
        self._placement = Placement(runner, cache, self.masks)
        self._planner = Planner(runner, self.masks)
        self._retries = Retries()
        runner.states.live_slots = lambda: slots_of(self._sequences())
        runner.before_device_call = self._deliver
        self._tasks: list[AnyTask] = []  # oldest first
        self._involved: list[AnyTask] = []  # those that the work in hand is for: its time and its errors are theirs

    def add(self, task: AnyTask) -> None:
        self._deliver()
        self._tasks.append(task)
        try:
            task.begin()
        except BaseException as error:
            task.error = error
            self._recover(error, [task])

    def step(self) -> bool:
        """Make one pass. Returns False if there is nothing to do until a caller acts."""
        self._retire()
        if not self._tasks:
            return False
        began, device_began = perf_counter(), self._runner.stack.device_time
        try:
            admitted = self._admit()
            ready = [sequence for sequence in admitted.sequences if sequence.is_ready]
            if ready:
                plan, first_row = self._plan(ready, admitted)
                self._run(plan, first_row)
                self._hand_out(plan)
            elif not admitted.newcomers:
                self._deliver()
                return any(task.cancelled for task in self._tasks)
        except BaseException as error:
            self._recover(error, self._involved or self._tasks[:1])
        self._account(began, device_began)
        return True

    def _deliver(self) -> None:
        """Wake the callers that have events. That is put off until the device is busy, since they take the GIL."""
        for task in self._tasks:
            if task.outbox:
                task.deliver()

    def _admit(self) -> Admitted:
        """Choose who runs, and give the newcomers as much of their prompts as is cached anywhere."""
        self._involved = self._retries.may_run(self._foremost())  # zeroing the cache or checking masks may fail
        self._cache.repair()
        self._runner.states.trim()
        admitted = self._admission.choose(self._involved)
        for sequence in admitted.newcomers:
            self._involved = [sequence.task]
            if not sequence.task.reads_once:
                self._restore(sequence, admitted)
        for sequence in admitted.sequences:
            if self._runner.states.in_use or sequence.prompt.spans:
                self._settle(sequence)
        self._involved = admitted.tasks
        return admitted

    def _foremost(self) -> list[AnyTask]:
        """The tasks that may run. Work ahead gives up the device, and its rows, to any other."""
        tasks = [task for task in self._tasks if not task.paused]
        requests = [task for task in tasks if not task.works_ahead]
        if 0 < len(requests) < len(tasks):
            self._placement.release(sequence for sequence in self._sequences() if sequence.task.works_ahead)
        return requests or tasks

    def _settle(self, sequence: Sequence) -> None:
        """Rewind a sequence to where it can go on from."""
        slot, states = sequence.live_slot, self._runner.states
        states.settle(slot)
        if sequence.picture_tokens:  # the rewind may have gone back into a picture
            slot.truncate(self._runner.costs.last_prefill_start)
            states.settle(slot)

    def _restore(self, sequence: Sequence, admitted: Admitted) -> None:
        def allocate(count: int) -> int:
            return self._placement.allocate(count, admitted.sequences, self._waiting(admitted))

        self._deliver()  # restoring may take long
        slot, task = sequence.live_slot, sequence.task
        cached = self._cache.restore(slot, sequence.reusable_keys, allocate)
        if len(admitted.sequences) == 1 and self._planner.is_quicker_afresh(sequence):
            slot.truncate(0)
            cached.clear()
        task.meter.admit(cached)
        if self._runner.states.in_use:
            _add_parting_point(sequence, self._runner.states.parting_point(sequence.reusable_keys, task.adapter))
        task.report_progress(sequence)
        if not sequence.pending:
            sequence.wants_pass = False
            known_logits = slot.prompt_logits.logits if slot.prompt_logits else None
            self._advance(sequence, Output(self._runner, 0, known_logits))

    def _plan(self, ready: list[Sequence], admitted: Admitted) -> tuple[Plan, int]:
        """The next pass, and the first of the cache rows that it will write."""
        running, waiting = admitted.sequences, self._waiting(admitted)
        self._placement.compact_if_it_pays(running, waiting)
        ready = self._planner.one_long_prompt(ready)
        while True:
            self._placement.lower_pictures(ready, running, waiting)
            compactions = self._cache.compactions
            plan = self._planner.plan(ready, spare_rows=self._runner.layout.limit - admitted.rows)
            first_row = self._placement.allocate(plan.rows, running, waiting)
            if self._cache.compactions == compactions:  # else rows have moved, perhaps out of the group's sight
                return plan, first_row

    def _run(self, plan: Plan, first_row: int) -> None:
        self._planner.note_turn(plan)
        self._involved, segments = [], []
        for member in plan.members:
            segments.append(member.sequence.segment(member.count, member.draft))
            if member.sequence.task not in self._involved:
                self._involved.append(member.sequence.task)
        self._retries.note_pass(self._involved)
        first = plan.members[0].sequence
        self._runner.run(plan.shape, segments, first_row, then_post=first.pending == 1 and bool(first.tokens))
        for task in self._involved:
            task.meter.count_pass(plan.shape.rows)
        for place, member in enumerate(plan.members):
            member.sequence.task.meter.encoder_time += segments[place].encoder_time

    def _hand_out(self, plan: Plan) -> None:
        first_row = 0
        for member in plan.members:
            sequence, last_row = member.sequence, first_row + member.count - 1
            sequence.task.report_progress(sequence)
            if sequence.live_slot.length in sequence.checkpoints:
                self._runner.states.keep(sequence.live_slot)
            if sequence.pending <= 0 and not sequence.task.error:  # a draft takes the slot past the sequence's end
                self._advance(sequence, Output(self._runner, last_row))
                if member.draft:
                    self._verify_draft(member, last_row)
            first_row += member.count + len(member.draft)

    def _verify_draft(self, member: Member, row: int) -> None:
        """A draft only saves passes: every token is still drawn in the ordinary way, until one differs."""
        sequence, task, draft = member.sequence, member.sequence.task, member.draft
        slot, states = sequence.live_slot, self._runner.states
        draft_start = len(slot) - len(draft)
        while True:
            written = sequence.tokens[draft_start - len(sequence.prompt) :]
            accepted = common_prefix(written, draft)
            if accepted < len(written) or sequence.finished or task.error or task.cancelled:
                break
            self._advance(sequence, Output(self._runner, row + accepted))
        task.meter.drafted += len(draft)
        task.meter.accepted += min(accepted, len(written) - 1) if written else 0
        slot.truncate(draft_start + accepted)
        _drop_last_row(sequence)
        if not states.is_loaded(slot):
            states.undo_pass(slot, draft_start - member.count)

    def _advance(self, sequence: Sequence, output: Output) -> None:
        try:
            sequence.task.advance(sequence, output)
        except DeviceError:
            raise
        except Exception as error:  # its own grammar or options, which concern nobody else
            sequence.task.error = error
        self._retries.discard(sequence.task)

    def _recover(self, error: BaseException, involved: list[AnyTask]) -> None:
        """Fail the task that caused the error. If it is not clear which did, they run again one by one."""
        corrupt = isinstance(error, CorruptCacheError)
        in_cache = [task for task in self._tasks if slots_of(task.sequences)]
        if cause := self._retries.note_failure(involved, in_cache if corrupt else None):
            cause.error = error
        for sequence in self._sequences():
            if corrupt:
                sequence.slot = None
            elif sequence.slot is not None:
                sequence.slot.truncate(common_prefix(sequence.slot.keys, sequence.keys))  # a draft may be unchecked
                _drop_last_row(sequence)
        if corrupt:
            self._cache.mark_corrupt()

    def _account(self, began: float, device_began: float) -> None:
        """Every reply in progress has waited for this step. Those that it was for share its work."""
        seconds, device_seconds = perf_counter() - began, self._runner.stack.device_time - device_began
        for task in self._tasks:
            if task in self._involved:
                task.meter.work(began, seconds, device_seconds, len(self._involved))
            elif not task.paused:
                task.meter.wait(seconds)

    def _retire(self) -> None:
        """Let go of what has ended. Its rows stay in the cache for later prompts."""
        for task in self._tasks.copy():
            is_over = task.error is not None or task.cancelled
            for sequence in task.sequences.copy():
                if is_over or sequence.finished:
                    task.sequences.remove(sequence)
                    if sequence.slot is not None and not task.reads_once:
                        self._cache.retain(sequence.slot, len(sequence.prompt))
            if not task.sequences:
                self._tasks.remove(task)
                self._involved = []
                self._retries.discard(task)
                task.send(Ended(task.error))

    def vacate(self) -> None:
        """Empty the device's cache, for a caller that needs it all. Sequences in progress find their rows again."""
        self._placement.release(self._sequences())
        self._cache.offload_idle([])
        self._cache.repair()

    def end_all(self, message: str, unstarted: list[AnyTask]) -> None:
        self._retire()
        self._tasks += unstarted
        for task in self._tasks:
            task.error = AxllmError(message)
        self._retire()

    def _sequences(self) -> list[Sequence]:
        return [sequence for task in self._tasks for sequence in task.sequences]

    def _waiting(self, admitted: Admitted) -> list[Sequence]:
        running = set(admitted.sequences)
        return [x for task in self._tasks for x in task.sequences if x not in running and x.slot is not None]


class Retries:
    """Finds out which task a failure belongs to.

    A shared pass may fail because of any member, and a NaN may come from any task that has written a row.
    So those tasks run again one at a time, until each gets a result or fails alone.
    """

    def __init__(self) -> None:
        self._queue: list[AnyTask] = []
        self._writers: set[int] = set()  # the numbers of the first tasks to write rows since they were zeroed

    def may_run(self, tasks: list[AnyTask]) -> list[AnyTask]:
        """The one task that is being retried, or else all of these."""
        for task in self._queue:
            if task in tasks:
                return [task]
        return tasks

    def note_pass(self, tasks: list[AnyTask]) -> None:
        if len(self._writers) < 2:
            self._writers |= {tasks[0].number, tasks[-1].number}

    def note_failure(self, involved: list[AnyTask], in_corrupt_cache: list[AnyTask] | None) -> AnyTask | None:
        """Returns the task that caused it, if that is clear. A corrupt cache is about to be zeroed."""
        is_clear = len(involved) == 1
        if in_corrupt_cache is not None:
            is_clear = is_clear and self._writers <= {involved[0].number}
            self._writers = set()
        if is_clear:
            return involved[0]
        self._queue = list(dict.fromkeys(involved + (in_corrupt_cache or []) + self._queue))
        return None

    def discard(self, task: AnyTask) -> None:
        if task in self._queue:
            self._queue.remove(task)


def _add_parting_point(sequence: Sequence, length: int) -> None:
    """A checkpoint costs a pass and a snapshot, so it must save more than a few tokens."""
    below = [known for known in sequence.checkpoints if known <= length]
    if length - max([len(sequence.live_slot), *below]) >= WORTH_KEEPING:
        sequence.checkpoints.add(length)


def _drop_last_row(sequence: Sequence) -> None:
    """A sequence that goes on must have its last token pending: that row gives the next logits."""
    if sequence.slot is not None and sequence.wants_pass and not sequence.finished:
        sequence.slot.truncate(len(sequence) - 1)
