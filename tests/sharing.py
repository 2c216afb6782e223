"""Helpers for tests in which several requests use one model at once."""

from axllm.api.loaded import engine_of
from tests.support import assert_close, log_softmax

CHECKABLE = {"logprobs": True, "ignore_eos": True}


def with_cheap_chunks(llm):
    """Chunks and sharing then always pay, even in a group that was never run."""
    engine_of(llm).runner.costs.fixed = (1.5, 0)
    return llm


def assert_as_alone(cold, ids, reply, every=1, **options):
    """The tokens of every choice have the probabilities that they have in a cache of their own."""
    for choice in reply.choices:
        assert [item.token_id for item in choice.logprobs] == choice.token_ids
        for place, item in list(enumerate(choice.logprobs))[::every]:
            logits = cold(ids + choice.token_ids[:place], **options)
            assert_close(item.logprob, log_softmax(logits)[item.token_id])
