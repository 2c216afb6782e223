import math

import numpy as np
import pytest

from axllm import InputError
from axllm.base.options import Options
from axllm.scheduler.sampling import Sampler, draw, top
from tests.support import log_softmax, user
from tests.support.distributions import plain_distribution


@pytest.mark.parametrize("size", [50, 20_000])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"top_k": 7},
        {"top_k": 300},
        {"top_p": 0.5},
        {"top_p": 0.97},
        {"min_p": 0.02},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_draws_follow_the_textbook_distribution(size, given, loop):
    scores, options = np.random.RandomState(0).normal(0, 2, size).astype("f"), Options(temperature=0.8, **given)
    expected = np.cumsum(plain_distribution(scores, options))
    for uniform in np.linspace(0.001, 0.999, 60):
        token = draw(scores, options, uniform)
        below = expected[token - 1] if token else 0
        assert below < expected[token]
        assert below - 1e-4 <= uniform <= expected[token] + 1e-4


@pytest.mark.parametrize(("top_p", "last"), [(0, 1), (0.25, 1), (0.26, 2), (0.75, 4), (0.99, 5)])
def test_ties_at_the_edge_of_top_p_go_to_the_lower_ids(top_p, last, loop):
    scores, options = np.array([-np.inf, 3, 3, -np.inf, 3, 3, -np.inf], "f"), Options(temperature=1, top_p=top_p)
    assert [draw(scores, options, uniform) for uniform in (0, 1 - 2**-53)] == [1, last]


def test_top_equals_a_full_sort_also_with_ties():
    for seed in range(20):
        scores = np.random.RandomState(seed).normal(0, 3, 9000 + seed).round().astype("f")
        assert top(scores, 1 + 20 * seed).tolist() == np.argsort(-scores, kind="stable")[: 1 + 20 * seed].tolist()


def test_penalties_and_bias():
    def adjusted(**given):
        sampler, scores = Sampler(Options(**given), [0], [4], 0), np.array([2, -2, 2, 2, 2], "f")
        for token in (1, 2, 2):
            sampler.note(token)
        sampler.adjust(scores, [1, 2, 2], True)
        return scores.tolist()

    assert adjusted(repetition_penalty=2) == [1, -4, 1, 2, 2]  # the prompt counts, as in transformers
    assert adjusted(repetition_penalty=2, penalty_window=2) == [2, -2, 1, 2, 2]
    assert adjusted(frequency_penalty=0.5, presence_penalty=0.25) == [2, -2.75, 0.75, 2, 2]
    assert adjusted(logit_bias={3: -1}, min_tokens=4) == [2, -2, 2, 1, -math.inf]


@pytest.mark.parametrize(
    "given",
    [{"top_k": 1, "top_p": 0.8}, {"temperature": 1e-8}, {"top_p": 0}, {"min_p": 1}, {"temperature": 0, "top_k": 50}],
)
def test_one_candidate_always_survives(sim, cold, given):
    assert sim.generate("Hello", max_tokens=1, **{"temperature": 1} | given).token_ids == [
        log_softmax(cold("Hello")).argmax()
    ]


def test_seeds_repeat_and_zero_is_a_seed(backend):
    llm = backend()

    def tokens(**given):
        return llm.chat(user("the old ferry"), temperature=1, max_tokens=20, **given).token_ids

    assert tokens(seed=0) == tokens(seed=0) == tokens(seed=0, top_k=0) == tokens(seed=0, top_k=10**6)
    assert tokens(seed=0) != tokens(seed=1)
    assert tokens() != tokens()


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"min_tokens": 5, "max_tokens": 4},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"stop": [1]},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {1: math.nan}},
        {"n": 3, "best_of": 2},
        {"tool_choice": "required"},
        {"speculate": "no"},
        {"temprature": 1},
    ],
)
def test_bad_options_are_refused_by_name(sim, given):
    with pytest.raises(InputError, match=next(iter(given))):
        sim.chat(user("Hello"), **given)


def test_min_tokens_holds_back_the_end(scripted):
    llm = scripted({"Hello": "red green"})
    assert len(llm.generate("Hello", min_tokens=6).token_ids) == 7
    assert llm.generate("Hello", min_tokens=2, stop="red").text == "red green"


def test_logprobs_are_the_models_own(sim, cold):
    reply = sim.generate("Hello", max_tokens=3, logprobs=4, temperature=0.5, seed=1)
    expected, first = log_softmax(cold("Hello")), reply.logprobs[0]
    assert first.logprob == pytest.approx(expected[reply.token_ids[0]], abs=0.05)
    assert [x.logprob for x in first.top] == pytest.approx(sorted(expected)[:-5:-1], abs=0.05)
    assert reply.cumulative_logprob == pytest.approx(sum(x.logprob for x in reply.logprobs))


def test_only_a_real_filter_turns_a_greedy_model_to_sampling(sim):
    def replies(**given):
        return {tuple(sim.generate("Hello", max_tokens=6, seed=seed, **given).token_ids) for seed in range(4)}

    assert replies(top_p=1, top_k=0, min_p=0) == replies()
    assert len(replies(top_p=0.99)) == 4
