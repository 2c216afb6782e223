"""The shortcuts on bf16 bits against the plain way: convert every logit, adjust it, and sort."""

import random

import numpy as np
import pytest

from axllm.base.options import Options
from axllm.base.tensors import BF16
from axllm.runtime.logits import Logits, SoftCap
from axllm.scheduler.sampling import Sampler
from tests.support.distributions import plain_distribution

pytestmark = pytest.mark.usefixtures("loop")  # the scans are in C too

FILTERS = [
    {"temperature": 0},
    {},
    {"top_k": 2},
    {"top_k": 40},
    {"top_k": 300},
    {"top_p": 0.9},
    {"top_p": 0},
    {"min_p": 0.05},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.01},
]


def plain_scores(output, cap, options, prompt, reply, stop_id):
    scores = output.astype(np.float32)
    if cap:
        scores = cap * np.tanh(scores / cap)
    for token in set(reply[-options.penalty_window :] if options.penalty_window else prompt + reply):
        penalty = np.float32(options.repetition_penalty)
        scores[token] = scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
    for token in set(reply):
        scores[token] -= options.frequency_penalty * reply.count(token) + options.presence_penalty
    for token, bias in options.logit_bias.items():
        scores[token] += bias
    if len(reply) < options.min_tokens:
        scores[stop_id] = -np.inf
    return scores


@pytest.mark.parametrize("given", FILTERS, ids=str)
def test_a_shortlist_draws_what_the_whole_vocabulary_would(given, loop):
    answered = 0
    for seed in range(loop == "C", 60, 2):
        choose, numbers = random.Random(seed), np.random.RandomState(seed)
        vocab, cap = choose.choice([30, 12_007, 18_001, 70_001]), choose.choice([None, None, 30.0])
        output = numbers.normal(choose.choice([-9, 0, 0, 40]), choose.choice([0.5, 3, 6]), vocab + 5).astype(BF16)
        output[numbers.randint(vocab)], output[vocab:] = -np.inf, 200
        best = np.argsort(-output[:vocab].astype("f"))[:20].tolist()  # so that the adjustments matter
        prompt, reply, stop_id = choose.choices(best, k=9), choose.choices(best, k=6), best[0]
        adjustments = [
            {"repetition_penalty": choose.choice([0.7, 1.5]), "penalty_window": choose.choice([0, 3])},
            {"frequency_penalty": 0.75, "presence_penalty": -0.5},
            {"logit_bias": {best[0]: -50, choose.randrange(vocab): choose.choice([4, 90])}},
            {"min_tokens": 10},
        ]
        chosen = {key: value for x in choose.sample(adjustments, choose.randrange(3)) for key, value in x.items()}
        options = Options(**{"temperature": choose.choice([0.02, 0.7, 1, 3]), "seed": seed} | given | chosen)
        sampler = Sampler(options, prompt, [stop_id], 0)
        for token in reply:
            sampler.note(token)
        scores = plain_scores(output[:vocab], cap, options, prompt, reply, stop_id)
        uniforms = np.random.default_rng([seed, 0])
        for for_shortlist in (False, True, True):
            token = sampler.choose_quickly(Logits(output, vocab, cap and SoftCap(cap), for_shortlist), reply)
            if token is None:
                break
            answered += 1
            if options.temperature == 0 or options.top_p == 0:
                assert token == scores.argmax(), seed
            else:
                below_and_with = np.cumsum([0, *plain_distribution(scores, options)])[token : token + 2]
                assert below_and_with[0] < below_and_with[1], seed
                assert below_and_with[0] - 1e-4 <= uniforms.random() <= below_and_with[1] + 1e-4, seed
    assert answered > 40


@pytest.mark.parametrize("level", [-20, 0, 20])
@pytest.mark.parametrize("bits", [0x7F80, 0x7F81, 0x7FC0, 0xFF81, 0xFFC0, 0xFFFF])
def test_infinity_and_every_nan_are_noticed_except_in_padding(bits, level):
    for place in (0, 4000, 8999, 9000):
        output = np.random.RandomState(0).normal(level, 1, 9001).astype(BF16)
        output.view(np.uint16)[place] = bits
        for for_shortlist in (False, True):
            assert Logits(output, 9000, SoftCap(30), for_shortlist).is_finite == (place == 9000)


@pytest.mark.parametrize("changed", [None, [3], [8999], [0, 281, 8992]])
def test_a_shortlist_has_the_best_wherever_they_lie(changed):
    for places in ([0, 1, 2], [3, 284, 565], [8991, 8992, 8999]):  # in a row, in a column, and past the last row
        output = np.random.RandomState(0).uniform(1, 2, 9000).astype(BF16)
        output[places] = [7, 9, 8]
        ids = Logits(output, 9000).shortlist(3, changed and np.array(changed)).tolist()
        assert ids == sorted(set(ids))
        assert {*places, *(changed or ())} <= set(ids)


@pytest.mark.parametrize("for_shortlist", [False, True])
def test_a_new_scan_keeps_nothing_of_the_last(for_shortlist):
    output = np.ones(9000, BF16)
    logits = Logits(output, 9000)
    for seed, level in enumerate([0, 0, -20, np.nan, 0]):
        output[:] = np.random.RandomState(seed).normal(0, 2, 9000) + level
        logits.scan(for_shortlist)
        assert logits.is_finite == np.isfinite(level)
        if logits.is_finite:
            assert logits.best == output.astype("f").argmax()
        if level == 0:
            assert {*np.argsort(-output.astype("f"))[:5]} <= {*logits.shortlist(5, None)}


@pytest.mark.parametrize("values", [[-3, -1, -2, -1], [-0.0, 0.0, -1], [1, 5, 5, -np.inf], [-np.inf, -7]])
def test_the_best_token_is_the_first_of_the_highest(values):
    assert Logits(np.array(values, BF16), len(values)).best == np.argmax(values)
