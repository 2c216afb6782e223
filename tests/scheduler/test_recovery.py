"""Faults and interruptions where two of the scheduler's features meet. No request may suffer for another's."""

import threading
from dataclasses import replace

import pytest

from axllm import DeviceError
from axllm.runtime.slot import Prompt, Span
from axllm.scheduler.scoring import Classification
from axllm.scheduler.task import Prefill, WorkAhead
from tests.support import assert_close, tiny
from tests.support.emulator.models import SMALL
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks

PLAIN = {"speculate": False, **CHECKABLE}
PATIENCE = 20  # seconds, after which a request counts as hung


@pytest.fixture
def llm(load, checkpoint):
    return with_cheap_chunks(load(checkpoint, groups=SMALL))


@pytest.fixture
def engine(llm):
    return llm.engine


@pytest.fixture
def fail_once(engine, monkeypatch):
    """Make a method of the stack raise, at its first call for which `when` holds. Returns the errors raised."""

    def arm(name, error, when=lambda *arguments: True):
        stack, raised = engine.runner.stack, []
        method = getattr(stack, name)

        def failing(*arguments):
            if not raised and when(*arguments):
                raised.append(error)
                raise error
            return method(*arguments)

        monkeypatch.setattr(stack, name, failing)
        return raised

    return arm


def run_together(engine, tasks):
    """Returns each one's error."""
    engine.enqueue(tasks)
    return [task.events.get(timeout=PATIENCE).error for task in tasks]


def paused_reply(llm, ids, **options):
    """A stream whose reader has fallen behind, and its task."""
    stream, engine = llm.generate(ids, stream=True, max_tokens=30, **PLAIN, **options), llm.engine
    next(stream)
    while not engine.call(lambda: stream._task.paused):
        pass
    return stream, stream._task


def test_labels_are_scored_again_after_a_shared_pass_has_failed(engine, fail_once):
    def classification(seed):
        return Classification(Prompt.from_ids(tiny.prompt(3, seed)), None, {"a": [5], "b": [6]}, engine.stop_ids)

    expected = engine.run(classification(0))
    raised, tasks = fail_once("post", DeviceError("once")), [classification(0), classification(1)]
    assert run_together(engine, tasks) == [None, None]
    assert raised
    assert tasks[0].result == pytest.approx(expected, abs=0.05)


def test_a_seeded_reply_resumes_where_another_seeded_prompt_has_ended(llm, engine, cold):
    ids = tiny.prompt(4, 0)
    stream, task = paused_reply(llm, ids, seed=1)
    bystander, _ = paused_reply(llm, tiny.prompt(4, 1))  # a reply that is all alone skips admission
    engine.call(engine.scheduler.vacate)
    llm.generate(ids + task.sequences[0].tokens, seed=1, max_tokens=1)
    watchdog = threading.Timer(PATIENCE, stream.cancel)
    watchdog.start()
    reply = stream.result()
    watchdog.cancel()
    bystander.close()
    assert reply.finish_reason == "length"
    assert_as_alone(cold, ids, reply, every=10)


@pytest.mark.parametrize("error", [DeviceError("once"), MemoryError()])
def test_a_fault_while_masks_are_checked_for_newcomers_spares_the_reply_in_progress(
    llm, engine, cold, fail_once, error
):
    ids = tiny.prompt(4, 0)
    stream, _ = paused_reply(llm, ids)
    calls = []
    raised = fail_once("run", error, lambda call: call.depth and (calls.append(call) or len(calls) == 3))
    newcomers = [WorkAhead(Prompt.from_ids(tiny.prompt(4, seed)), None) for seed in (1, 2)]
    assert run_together(engine, newcomers) == [None, None]
    assert raised
    assert_as_alone(cold, ids, stream.result(), every=5)


def test_rows_that_ran_out_of_memory_halfway_through_a_move_are_not_used(llm, engine, cold, fail_once):
    prompts = [tiny.prompt(4, seed) for seed in range(2)]
    (first, _), (second, task) = (paused_reply(llm, ids) for ids in prompts)
    slots = [task.sequences[0].slot, first._task.sequences[0].slot]
    fail_once("write_rows", MemoryError(), lambda layer, *rest: layer == 1)
    with pytest.raises((DeviceError, MemoryError)):
        engine.call(lambda: engine.cache.compact(slots, []))
    for ids, stream in zip(prompts, (first, second), strict=True):
        assert_as_alone(cold, ids, stream.result(), every=5)


def test_work_ahead_that_is_under_suspicion_still_yields_to_a_request(llm, engine, fail_once, monkeypatch):
    ahead = [WorkAhead(Prompt.from_ids(tiny.prompt(length, length)), None) for length in (2, 3)]
    request = Classification(Prompt.from_ids(tiny.prompt(3, 0)), None, {"a": [5], "b": [6]}, engine.stop_ids)
    ended = []
    for task in (*ahead, request):
        task.on_event = lambda task=task: ended.append(task)
    fail_once("run", DeviceError("once"), lambda call: not call.depth and not engine.enqueue([request]))
    assert run_together(engine, ahead) == [None, None]
    assert ended[0] is request


def test_rows_that_a_picture_must_compute_again_are_not_counted_as_shared(load, checkpoint, cold, monkeypatch):
    """The second prompt parts from the first at 43, but no prefill pass can begin after 32."""
    engine = with_cheap_chunks(load(checkpoint, groups="16:63:0,16,32")).engine
    first = tiny.prompt(55, 1)
    second = first[:43] + tiny.prompt(5, 2)
    picture = Span(2, 48, lambda: engine.runner.embeddings[second[2:]][None], needs_prefill=True)
    prompts = [Prompt.from_ids(first), replace(Prompt.from_ids(second), spans=(picture,))]
    tasks = [Prefill(prompt, None, lambda slot, output: output.logits().dense(padded=True)) for prompt in prompts]
    recover, failures = engine.scheduler._recover, []
    monkeypatch.setattr(
        engine.scheduler, "_recover", lambda error, *rest: failures.append(error) or recover(error, *rest)
    )
    assert run_together(engine, tasks) == [None, None]
    assert failures == []
    assert_close(tasks[1].result, cold(second))
