"""What the planner's passes add up to, in decode steps. Real builds spend 2 to 12 or more of them on a chunk."""

import pytest

from axllm import LLM
from tests.support import tiny
from tests.support.sharing import with_chunk_cost

CHUNK, GROUPS = 32, "32:255:0,64,128"
PLAIN = {"speculate": False, "ignore_eos": True}
SYSTEM = tiny.prompt(50, 99)

# Each request's prompt, and the length of its reply
WORKLOADS = {
    "two replies": [(tiny.prompt(6, seed), 12) for seed in range(2)],
    "many short requests": [(tiny.prompt(5, seed), 4) for seed in range(16)],
    "a common prefix": [(SYSTEM + tiny.prompt(10, seed), 8) for seed in range(4)],
    "long prompts": [(tiny.prompt(70, seed), 4) for seed in range(3)],
    "a long prompt after replies": [*((tiny.prompt(20, seed), 20) for seed in range(3)), (tiny.prompt(120, 3), 2)],
    "a short prompt after a long one": [(tiny.prompt(150), 20), (tiny.prompt(30, 1), 4)],
    "more than the cache holds": [(tiny.prompt(60, seed), 16) for seed in range(4)],
}

pytestmark = pytest.mark.parametrize("chunk_cost", [1.5, 2, 12])


@pytest.fixture(scope="module")
def models(checkpoint, tmp_path_factory):
    """By `parallel`. Their masks are checked once, with passes of their own."""
    settings = {"groups": GROUPS, "cache_dir": tmp_path_factory.mktemp("kv")}
    with LLM(checkpoint, parallel=16, **settings) as many, LLM(checkpoint, parallel=1, **settings) as one:
        masks = many.engine.scheduler.masks
        assert many.engine.call(lambda: masks.gaps and masks.branches)
        yield {16: many, 1: one}


@pytest.fixture
def serve(models, chunk_cost):
    """Submits requests together. Returns the number of tokens in each pass that they took."""

    def serve_(requests, parallel=16):
        llm = with_chunk_cost(models[parallel], chunk_cost)
        llm.reset()
        streams = [llm.generate(ids, stream=True, max_tokens=count, **PLAIN) for ids, count in requests]
        with llm.engine.tracing() as calls:
            llm.engine.start(streams)
            assert [len(stream.result().token_ids) for stream in streams] == [count for _, count in requests]
        return [rows for layer, rows, *_ in calls if layer == 0]

    return serve_


def steps(passes, chunk_cost):
    return sum(1 if rows == 1 else chunk_cost for rows in passes)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_requests_cost_no_more_together_than_one_at_a_time(serve, chunk_cost, workload):
    together, in_turn = (steps(serve(WORKLOADS[workload], parallel=count), chunk_cost) for count in (16, 1))
    assert together <= in_turn


@pytest.mark.parametrize("replies", [2, 3, 12, 13])
def test_replies_share_their_passes_only_if_they_outnumber_a_chunks_cost(serve, chunk_cost, replies):
    passes = serve([([seed], 3) for seed in range(replies)])
    assert passes == ([replies] * 3 if replies > chunk_cost else [1] * 3 * replies)


def test_a_long_prompt_fills_up_the_last_pass_of_the_one_before(serve):
    assert serve([(tiny.prompt(48, seed), 1) for seed in range(2)]) == [CHUNK] * 3


def test_a_prompts_last_tokens_are_decoded_if_that_is_cheaper_than_a_chunk(serve, chunk_cost):
    assert serve([(tiny.prompt(CHUNK + 5), 1)]) == [CHUNK] + ([5] if chunk_cost < 5 else [1] * 5)
