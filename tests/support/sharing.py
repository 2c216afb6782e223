"""Helpers for tests in which several requests use one model at once."""

import time

from tests.support import assert_close, log_softmax

CHECKABLE = {"logprobs": True, "ignore_eos": True}


def with_chunk_cost(llm, steps):
    """Every chunk then costs so many decode steps, even in a group that was never run."""
    llm.engine.runner.costs.fixed = (steps, 0)
    return llm


def with_cheap_chunks(llm):
    """Chunks and sharing then always pay."""
    return with_chunk_cost(llm, 1.5)


def assert_as_alone(cold, ids, reply, every=1, **options):
    """The tokens of every choice have the probabilities that they have in a cache of their own."""
    for choice in reply.choices:
        assert [item.token_id for item in choice.logprobs] == choice.token_ids
        for place, item in list(enumerate(choice.logprobs))[::every]:
            logits = cold(ids + choice.token_ids[:place], **options)
            assert_close(item.logprob, log_softmax(logits)[item.token_id])


def wait_until_idle(talk):
    """A pause in a conversation that is just long enough for it to read ahead."""
    engine = talk._engine
    while talk._ahead._reading.is_preparing or engine.call(engine.scheduler._sequences):
        time.sleep(0.005)
