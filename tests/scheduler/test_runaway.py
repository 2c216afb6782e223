"""The runaway guard ends loops, and nothing else."""

import random

import pytest

from axllm.scheduler.choice import is_runaway
from tests.support import recorded_tasks, tiny


def cut_at(tokens):
    reply = "".join(map(chr, tokens))
    return next((count for count in range(1, len(reply) + 1) if is_runaway(reply[:count])), None)


@pytest.mark.parametrize(("period", "span"), [(1, 128), (7, 128), (42, 128), (43, 129), (200, 600), (512, 1536)])
def test_a_loop_is_cut_after_three_rounds_and_128_tokens(period, span):
    opening, loop = list(range(1000, 1030)), list(range(period))
    assert cut_at(opening + loop * 200) == len(opening) + span


def test_it_agrees_with_looking_at_every_period():
    rng = random.Random(0)
    for _ in range(30):
        tokens = []
        while len(tokens) < 300:  # loops within loops, most of which end in time
            tokens += (rng.choices(range(3), k=rng.randint(1, 5)) * rng.randint(1, 9) + [3]) * rng.randint(1, 6)
        loops = (
            end
            for end in range(len(tokens) + 1)
            for period in range(1, end // 3 + 1)
            if (start := end - max(128, 3 * period)) >= 0
            and tokens[start + period : end] == tokens[start : end - period]
        )
        assert cut_at(tokens) == next(loops, None)


def test_real_replies_are_cut_only_where_they_loop():
    assert [task["name"] for task in recorded_tasks() if cut_at(task["reply"])] == ["pasta"]  # basil, for ever


def test_the_option(scripted):
    llm = scripted({"Hello": tiny.prompt(5) * 40})
    assert llm.generate("Hello").finish_reason == "stop"
    *_, last = stream = llm.generate("Hello", runaway_guard=True, stream=True)
    assert (last.finish_reason, last.stats.finish_reason, len(stream.reply.token_ids)) == ("runaway", "runaway", 128)
    assert len(llm.generate("Hello", runaway_guard=True, min_tokens=150).token_ids) == 150


@pytest.mark.parametrize("kind", [{"n": 2}, {"beam_width": 2}])
def test_each_choice_has_its_own_guard(sim, kind):
    reply = sim.generate("Hello", logit_bias={120: 100}, runaway_guard=True, **kind)
    assert {(choice.finish_reason, choice.text) for choice in reply.choices} == {("runaway", "x" * 128)}
