"""Several requests on one model: what they share, and that none harms another. Calls are counted, never timed."""

import asyncio
import threading
from itertools import islice

import numpy as np
import pytest

from axllm import AxllmError, DeviceError
from tests.support import tiny, user
from tests.support.emulator.models import compile_model
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks, with_chunk_cost

PLAIN = {"speculate": False, **CHECKABLE}
LAYERS = tiny.BASE["num_hidden_layers"]


@pytest.fixture
def open_llm(card, load, compiled):
    return lambda **settings: with_cheap_chunks(load(compiled, **settings))


@pytest.fixture
def llm(open_llm):
    return open_llm()


@pytest.fixture
def poison(llm, monkeypatch):
    """A token that makes the model compute NaN."""
    table, token = llm.engine.runner.embeddings.table, 301
    read, nan = table.read, np.full_like(table[token], np.nan).tobytes()
    monkeypatch.setattr(table, "read", lambda row: nan if row == token else read(row))
    return token


def together(llm, prompts, **options):
    streams = [llm.generate(prompt, stream=True, **PLAIN, **options) for prompt in prompts]
    llm.engine.start(streams)
    return streams


class Watch:
    """What reaches the stack from now on. The checks of the masks, which run once, are got out of the way first."""

    def __init__(self, llm, monkeypatch):
        masks = llm.engine.scheduler.masks
        llm.engine.call(lambda: masks.gaps and masks.branches)
        llm.reset()
        self.passes = []  # the positions of each one's real rows
        self.uploads = 0  # of cache rows that were offloaded or are being moved
        stack = llm.engine.runner.stack
        run, write_rows = stack.run, stack.write_rows

        def watched_run(call):
            self.passes.append(call.indices[0, : call.real].tolist())
            run(call)

        def counted_write(*arguments):
            self.uploads += 1
            write_rows(*arguments)

        monkeypatch.setattr(stack, "run", watched_run)
        monkeypatch.setattr(stack, "write_rows", counted_write)

    @property
    def rows(self):
        return sum(map(len, self.passes))


def test_replies_share_their_passes(llm, cold, monkeypatch):
    watch, prompts = Watch(llm, monkeypatch), [tiny.prompt(4, seed) for seed in range(4)]
    for ids, stream in zip(prompts, together(llm, prompts, max_tokens=10), strict=True):
        assert_as_alone(cold, ids, stream.result())
    assert watch.passes == [[0, 1, 2, 3] * 4, *([position] * 4 for position in range(4, 13))]


def test_replies_take_turns_where_a_chunk_costs_more_than_their_steps(llm, monkeypatch):
    watch = Watch(llm, monkeypatch)
    with_chunk_cost(llm, 8)
    for stream in together(llm, [[5], [6]], max_tokens=4):
        stream.result()
    assert watch.passes == [[0], [0], [1], [1], [2], [2], [3], [3]]


def test_a_common_prefix_is_computed_once_for_chats_that_arrive_together(llm, cold, monkeypatch):
    watch, system = Watch(llm, monkeypatch), {"role": "system", "content": "0123456789" * 5}
    chats = [[system, *user(letter * 3)] for letter in "WXYZ"]
    replies = llm.chat_many(chats, max_tokens=5, **PLAIN)
    positions = [position for rows in watch.passes for position in rows]
    assert [positions.count(position) for position in range(50)] == [1] * 50
    assert watch.uploads == 0
    assert sorted(reply.usage.cached_tokens > 50 for reply in replies) == [False, True, True, True]
    for messages, reply in zip(chats, replies, strict=True):
        assert_as_alone(cold, llm.render(messages), reply)


def test_two_streams_read_in_step_compute_and_copy_no_row_twice(llm, monkeypatch):
    watch = Watch(llm, monkeypatch)
    one, other = (llm.generate(tiny.prompt(40, seed), stream=True, max_tokens=50, **PLAIN) for seed in (1, 2))
    assert len(list(zip(one, other, strict=True))) == 50
    assert (watch.rows, watch.uploads) == (2 * (40 + 49), 0)


@pytest.mark.parametrize("kind", ["three streams", "two adapters", "recurrent layers"])
def test_other_streams_read_in_step_compute_no_row_twice(card, load, checkpoint, tmp_path, monkeypatch, kind):
    source = tiny.write_hybrid(tmp_path / "hybrid") if kind == "recurrent layers" else checkpoint
    llm = load(compile_model(source, tmp_path / "build", rank=4 if kind == "two adapters" else 0))
    adapters = [None] * (3 if kind == "three streams" else 2)
    if kind == "two adapters":
        adapters = [tiny.write_adapter(tmp_path / f"adapter{seed}", seed) for seed in (1, 2)]
    watch = Watch(llm, monkeypatch)
    streams = [
        llm.generate(tiny.prompt(20, seed), stream=True, max_tokens=40, adapter=adapter, **PLAIN)
        for seed, adapter in enumerate(adapters)
    ]
    assert len(list(zip(*streams, strict=True))) == 40
    assert watch.rows == len(streams) * (20 + 39)


def test_one_at_a_time_gives_the_order_and_the_rounding_of_separate_calls(open_llm, monkeypatch):
    chats, outcomes = [user(letter * 20) for letter in "XYZ"], []
    for at_once in (False, True):
        llm = open_llm(parallel=1)
        watch, options = Watch(llm, monkeypatch), {"max_tokens": 6, **PLAIN}
        replies = llm.chat_many(chats, **options) if at_once else [llm.chat(chat, **options) for chat in chats]
        outcomes.append((watch.passes, [reply.logprobs for reply in replies]))
    assert outcomes[0] == outcomes[1]
    waits = [reply.stats.queue_time for reply in replies]
    assert waits[0] < waits[1] < waits[2]


@pytest.mark.parametrize("cache_memory", [64, 0], ids=["offloaded", "computed again"])
def test_replies_that_outgrow_the_cache_together_all_finish(open_llm, cold, cache_memory):
    llm, prompts = open_llm(cache_memory=cache_memory), [tiny.prompt(10, seed) for seed in range(4)]
    replies = [stream.result() for stream in together(llm, prompts, max_tokens=90)]
    for ids, reply in zip(prompts, replies, strict=True):
        assert len(reply.token_ids) == 90
        assert_as_alone(cold, ids, reply, every=6)


def test_rows_may_move_just_when_a_pass_has_been_planned(llm, cold, monkeypatch):
    """Making room can compact the cache, which may lift a prompt's rows out of its planned group's sight."""
    cache, ids = llm.engine.cache, tiny.prompt(30)
    allocate, moved = cache.allocate, []

    def allocate_after_a_move(count, running, waiting):
        if len(running[0]) and not moved:
            moved.extend(running)
            cache.compact([], running)  # to the cache's far end
        return allocate(count, running, waiting)

    monkeypatch.setattr(cache, "allocate", allocate_after_a_move)
    assert_as_alone(cold, ids, llm.generate(ids, max_tokens=3, **PLAIN))
    assert moved


def test_a_request_that_needs_the_whole_cache_is_not_starved_by_later_ones(open_llm, cold, monkeypatch):
    llm = open_llm(parallel=4)
    watch, large = Watch(llm, monkeypatch), tiny.prompt(245)
    small = [tiny.prompt(8, seed) for seed in range(1, 41)]
    streams = together(llm, [*small[:3], large, *small[3:]], max_tokens=5)
    replies = [stream.result() for stream in streams]
    assert_as_alone(cold, large, replies[3])
    last_pass = next(number for number, positions in enumerate(watch.passes) if 248 in positions)
    started_later = sum(positions.count(7) for positions in watch.passes[last_pass:])
    assert started_later >= 20


def test_requests_that_wait_for_room_are_not_looked_up_at_every_step(llm, monkeypatch):
    cache, lookups = llm.engine.cache, []
    match = cache.match
    monkeypatch.setattr(cache, "match", lambda *given, **named: lookups.append(1) or match(*given, **named))
    for stream in together(llm, [tiny.prompt(140, seed) for seed in range(4)], max_tokens=12):
        stream.result()
    assert len(lookups) <= 8  # each once to begin, and once to be offloaded


def test_a_reader_is_woken_only_when_the_next_pass_is_ready(llm, monkeypatch):
    stream, runner, seen = llm.generate("Hello", stream=True, max_tokens=4, **PLAIN), llm.engine.runner, []

    def note_undelivered(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: seen.append(len(stream._task.outbox)) or original(*x))

    note_undelivered(runner.embeddings, "bf16_row")
    note_undelivered(runner.stack, "run")
    list(stream)
    assert seen[-6:] == [1, 0] * 3


def test_a_short_request_does_not_wait_for_a_long_one(llm, monkeypatch):
    watch = Watch(llm, monkeypatch)
    streams = [llm.generate([count], stream=True, max_tokens=count, **PLAIN) for count in (100, 4)]
    llm.engine.start(streams)
    assert [len(stream.result().token_ids) for stream in streams] == [100, 4]
    assert list(map(len, watch.passes)) == [2] * 4 + [1] * 96


@pytest.mark.parametrize("parallel", [1, 16])
def test_an_unread_stream_holds_nobody_up_and_goes_on_later(open_llm, cold, parallel):
    llm, ids, large = open_llm(parallel=parallel), tiny.prompt(60, 1), tiny.prompt(240, 2)
    unread = llm.generate(ids, stream=True, max_tokens=40, **PLAIN)
    next(unread)
    assert_as_alone(cold, large, llm.generate(large, max_tokens=5, **PLAIN))
    assert len(list(unread)) == 39
    assert_as_alone(cold, ids, unread.reply)


def test_a_cancelled_request_leaves_the_prefix_that_others_share(llm, cold):
    common, cancel = tiny.prompt(60), threading.Event()
    options = {"stream": True, "max_tokens": 30, **PLAIN}
    first = llm.generate(
        [*common, 1], cancel=cancel, progress=lambda done, total: done > 20 and cancel.set(), **options
    )
    second = llm.generate([*common, 2], **options)
    llm.engine.start([first, second])
    assert (first.result().finish_reason, second.result().finish_reason) == ("cancelled", "length")
    assert_as_alone(cold, [*common, 2], second.reply)


def test_a_failing_progress_function_fails_only_its_own_request(llm, cold):
    other = llm.generate([1, 2, 3], stream=True, max_tokens=40, **PLAIN)
    list(islice(other, 2))
    with pytest.raises(ZeroDivisionError):
        llm.generate(tiny.prompt(50), max_tokens=5, progress=lambda done, total: 1 / 0)
    assert_as_alone(cold, [1, 2, 3], other.result())


@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_shared_pass_that_fails_once_fails_nobody(llm, card, cold, monkeypatch, after):
    watch, prompts = Watch(llm, monkeypatch), [tiny.prompt(4, seed) for seed in range(3)]
    card.fail(card.execute, 2 * (LAYERS + len(prompts)) + after)  # in the third pass
    for ids, stream in zip(prompts, together(llm, prompts, max_tokens=6), strict=True):
        assert_as_alone(cold, ids, stream.result())
    assert watch.rows == 3 * (4 + 5) + 3


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("length", [4, 40], ids=["in a shared pass", "in the middle of a long prompt"])
def test_a_request_that_computes_nan_fails_alone(llm, cold, poison, place, length):
    prompts = [tiny.prompt(4, seed) for seed in range(2)]
    options = {"max_tokens": 8, "logit_bias": {poison: -100}}
    streams = together(llm, [*prompts[:place], [poison, *tiny.prompt(length, 9)], *prompts[place:]], **options)
    with pytest.raises(DeviceError, match="NaN"):
        streams.pop(place).result()
    for ids, stream in zip(prompts, streams, strict=True):
        assert_as_alone(cold, ids, stream.result())


def test_another_requests_nan_is_not_stored_in_a_prompt_cache(llm, cold, poison):
    cancel, system = threading.Event(), "the old ferry and the river"
    llm.generate([poison, *tiny.prompt(100)], cancel=cancel, progress=lambda done, total: done > 40 and cancel.set())
    llm.precompute(system)
    llm.reset()
    messages = [{"role": "system", "content": system}, *user("Hello")]
    reply = llm.chat(messages, max_tokens=3, logit_bias={poison: -100}, **PLAIN)
    assert reply.stats.cached_on_disk
    assert_as_alone(cold, llm.render(messages), reply)


def test_where_branches_fail_replies_take_turns_and_their_rows_stay(llm, card, cold, monkeypatch, caplog):
    card["causal_chunks"] = 1
    watch, prompts = Watch(llm, monkeypatch), [[5], [6], [7]]
    for ids, stream in zip(prompts, together(llm, prompts, max_tokens=10), strict=True):
        assert_as_alone(cold, ids, stream.result())
    assert watch.passes == [[position] for position in range(10) for _ in prompts]
    assert watch.uploads == 0
    assert caplog.text.count("take turns") == 1


def test_where_rows_cannot_be_hidden_replies_run_one_after_the_other(llm, card, cold, monkeypatch, caplog):
    card["plain_masks"] = 1
    watch, prompts = Watch(llm, monkeypatch), [[5], [6], [7]]
    for ids, stream in zip(prompts, together(llm, prompts, max_tokens=10), strict=True):
        assert_as_alone(cold, ids, stream.result())
    assert watch.passes == [[position] for _ in prompts for position in range(10)]
    assert caplog.text.count("one after the other") == 1


def test_a_stream_that_could_not_start_in_an_event_loop_still_closes(llm):
    async def read(stream):
        with stream:
            return [chunk async for chunk in stream]

    stream = llm.generate([1, 2], stream=True)
    llm.close()
    with pytest.raises(AxllmError, match="closed"):
        asyncio.run(read(stream))
