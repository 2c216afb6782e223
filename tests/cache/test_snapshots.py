"""Everything that rests on rewinding, on a model whose recurrent state cannot be rewound."""

import threading

import pytest

from axllm import LLM
from tests.support import assert_close, slow, tiny, user
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks, with_chunk_cost
from tests.support.walks import walk

SYSTEM = "You run the old ferry. Tickets cost 5, and the river is red."
TURN_MARKUP = 17  # its tokens from the start of one reply's turn to the start of the next reply
LONG_BUILD = "32:1023:0,256,512,768"
SHORT_REPLY = {"max_tokens": 6, "logit_bias": dict.fromkeys(range(97, 123), 20), **CHECKABLE}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_tokenizer(tiny.write_hybrid(tmp_path_factory.mktemp("hybrid") / "tiny"), tiny.NO_THINK_TEMPLATE)


@pytest.fixture(scope="module")
def fresh(hybrid, tmp_path_factory):
    """Logits from a zero state."""
    with LLM(hybrid, groups="1024:1024:0", cache_dir=tmp_path_factory.mktemp("empty")) as llm:
        yield lambda ids, **options: llm.reset() or llm.logits(ids, **options)


def computed(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def checked_chat(llm, fresh, messages, **options):
    reply = llm.chat(messages, **SHORT_REPLY | options)
    assert_as_alone(fresh, llm.render(messages), reply, every=5)
    return reply


def with_system(text):
    return [{"role": "system", "content": SYSTEM}, *user(text)]


def test_a_turn_recomputes_only_the_last_reply_and_its_own_text(backend, hybrid, fresh):
    llm, messages, last_reply = backend(hybrid, LONG_BUILD), with_system("Hello"), None
    for turn in range(10):
        reply = checked_chat(llm, fresh, messages)
        if last_reply:
            own_text = len(llm.embed(messages[-1]["content"]))
            assert computed(reply) <= len(last_reply.token_ids) + own_text + TURN_MARKUP
        messages += [reply.message, *user(f"and again {turn}")]
        last_reply = reply


def test_retry_undo_and_another_conversation_go_back_to_snapshots(backend, hybrid, fresh):
    llm, first = backend(hybrid, LONG_BUILD), with_system("good morning, old ferry")
    second = [*first, checked_chat(llm, fresh, first).message, *user("and the river?")]
    checked_chat(llm, fresh, second)
    assert computed(checked_chat(llm, fresh, second)) == 7  # the reply's opening
    instead = [*second[:-1], *user("red or blue?")]
    assert checked_chat(llm, fresh, instead).usage.cached_tokens == len(llm.render(first)) - 7
    assert checked_chat(llm, fresh, with_system("7 tickets")).usage.cached_tokens > 40
    checked_chat(llm, fresh, user("Something else entirely, and long enough to push the other rows out. " * 3))
    assert computed(checked_chat(llm, fresh, instead)) == 7


def test_a_repeated_prompt_and_one_that_parts_in_the_middle(backend, hybrid, fresh):
    llm, ids = backend(hybrid), tiny.prompt(120)
    llm.logits(ids)
    assert computed(llm.generate(ids, max_tokens=1)) == 1
    for seed, cached in ((1, 0), (2, 80)):  # the first to part there leaves a snapshot for the next
        other = ids[:80] + tiny.prompt(20, seed)
        reply = llm.generate(other, max_tokens=2, **CHECKABLE)
        assert reply.usage.cached_tokens == cached
        assert_as_alone(fresh, other, reply)


@pytest.mark.parametrize("kind", [{"n": 3, "temperature": 1, "seed": 0}, {"beam_width": 3, "n": 3}])
@pytest.mark.parametrize("budget", [128, 0])
def test_choices_and_beams(backend, hybrid, fresh, kind, budget):
    ids = tiny.prompt(30)
    reply = backend(hybrid, snapshot_memory=budget).generate(ids, max_tokens=8, **CHECKABLE, **kind)
    assert_as_alone(fresh, ids, reply, every=3)


def test_cancelling_in_a_prompt_and_in_a_reply(backend, hybrid, fresh):
    llm, ids, cancel = backend(hybrid), tiny.prompt(70), threading.Event()
    llm.generate(ids, cancel=cancel, progress=lambda done, total: done >= 32 and cancel.set())
    with llm.generate(ids, stream=True, **CHECKABLE) as stream:
        tokens = [next(stream).logprobs[0].token_id for _ in range(3)]
    assert stream.reply.usage.cached_tokens == 32
    assert_close(llm.logits([*ids, *tokens, 5]), fresh([*ids, *tokens, 5]))


def test_requests_take_long_turns_and_compute_a_common_prefix_once(backend, hybrid, fresh, monkeypatch):
    llm = backend(hybrid, LONG_BUILD)
    stack, uploads = llm.engine.runner.stack, []
    assert llm.engine.call(lambda: llm.engine.scheduler.masks.gaps)
    write_state = stack.write_state
    monkeypatch.setattr(stack, "write_state", lambda state: uploads.append(state) or write_state(state))
    prompts = [tiny.prompt(50) + tiny.prompt(5, seed) for seed in (1, 2, 3)]
    streams = [llm.generate(ids, stream=True, max_tokens=40, speculate=False, **CHECKABLE) for ids in prompts]
    llm.engine.start(streams)
    replies = [stream.result() for stream in streams]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 50, 50]
    assert len([state for state in uploads if state]) <= 12  # of 120 decode steps
    for ids, reply in zip(prompts, replies, strict=True):
        assert_as_alone(fresh, ids, reply, every=13)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_flood_of_newcomers_does_not_starve_an_older_reply(load, hybrid, checkpoint, recurrent):
    llm = load(hybrid if recurrent else checkpoint, groups="16:255", parallel=3)  # so that nobody shares a pass
    older = llm.generate(tiny.prompt(2), stream=True, max_tokens=5, ignore_eos=True)
    flood = [llm.generate([token], stream=True, max_tokens=1) for token in range(200)]
    streams, ended = [older, *flood], []
    for stream in streams:
        stream._task.on_event = lambda stream=stream: stream._task.sequences or ended.append(stream)
    llm.engine.start(streams)
    for stream in streams:
        stream.result()
    assert ended.index(older) < 100


def test_wrong_drafts_are_taken_back_without_a_snapshot(backend, hybrid, fresh, monkeypatch):
    llm = backend(hybrid)
    with_chunk_cost(llm, 0.6)
    stack, downloads = llm.engine.runner.stack, []
    read_state = stack.read_state
    monkeypatch.setattr(stack, "read_state", lambda: downloads.append(1) or read_state())
    ids = [1, 2, 1, 1, 2] * 6
    reply = llm.generate(ids, max_tokens=40, logit_bias={1: 20, 2: 20}, temperature=1, seed=0, **CHECKABLE)
    assert reply.stats.drafted_tokens > reply.stats.accepted_tokens > 0
    assert len(downloads) == 1  # the prompt's checkpoint
    assert_as_alone(fresh, ids, reply, every=3)


def test_a_draft_must_pay_for_being_read_twice(load, hybrid, checkpoint):
    def drafted(source):
        llm = load(source)
        with_chunk_cost(llm, 12)
        return llm.generate([1] * 30, max_tokens=30, logit_bias={1: 100}).stats.drafted_tokens

    assert drafted(checkpoint) > drafted(hybrid) == 0


def test_snapshots_stay_within_their_budget(load, hybrid):
    state_bytes = load(hybrid).engine.layout.state_bytes
    llm = with_cheap_chunks(load(hybrid, snapshot_memory=3.5 * state_bytes / 2**20))
    prompts = [tiny.prompt(40, seed) for seed in range(5)]
    for ids in prompts:
        llm.logits(ids)
    cached = [llm.generate(ids, max_tokens=1).usage.cached_tokens for ids in reversed(prompts)]
    assert cached == [39, 39, 39, 0, 0]


@pytest.mark.parametrize(
    ("backend", "budget"),
    [
        ("sim", 0),
        ("card", 128),
        *(pytest.param(name, 128, marks=slow) for name in ("sim", "chip", "axengine")),
        *(pytest.param(name, 0, marks=slow) for name in ("card", "chip", "axengine")),
    ],
    indirect=["backend"],
)
def test_every_request_equals_its_own_run_alone(backend, drivers, hybrid, fresh, tmp_path, request, budget):
    def open_llm(rank, **settings):
        return backend(hybrid, snapshot_memory=budget, **settings)

    driver = drivers.get(request.node.callspec.params["backend"])
    walk(open_llm, driver, fresh, tmp_path, examples=3, with_adapters=False)
