"""The warning that a prompt will be read one token at a time."""

import logging

import pytest

from axllm.base.messages import parse_messages
from axllm.base.options import Options
from tests.support import axllm, tiny, user
from tests.support.emulator.models import compile_model

GROUPS = "16:255:0,16,64,128"  # the last chunk of 16 follows 128 tokens
LIMIT = 144


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING)
    return lambda: [message for message in caplog.messages if "one token at a time" in message]


def system_prompt(llm, tokens):
    """One whose stored opening has this many tokens."""
    prompts = llm.engine.requests
    texts = ("7" * length for length in range(1, 200))
    opening = lambda text: prompts.opening(parse_messages([{"role": "system", "content": text}]), Options()).ids  # noqa: E731
    return next(text for text in texts if len(opening(text)) == tokens)


@pytest.mark.parametrize("beyond", [0, 1, 30])
def test_the_warning_counts_the_tokens_that_the_device_decodes(card, load, checkpoint, tmp_path, warnings, beyond):
    llm = load(compile_model(checkpoint, tmp_path / "model", GROUPS))
    card.zero_counts()
    llm.logits(tiny.prompt(LIMIT + beyond))
    assert card["decodes"] >= beyond * llm.engine.layout.layers
    if beyond:
        (message,) = warnings()
        assert f"has {LIMIT + beyond} tokens" in message
        assert f"limit is {LIMIT}" in message
        assert f"the last {beyond} " in message
    else:
        assert not warnings()


def test_each_loaded_model_warns_once(load, checkpoint, warnings):
    for loaded in (1, 2):
        llm = load(checkpoint, groups=GROUPS)
        llm.chat(user("7" * 150), max_tokens=1)
        assert len(warnings()) == loaded
        llm.generate(tiny.prompt(200), max_tokens=1)
        llm.precompute(system="7" * 150)
        assert len(warnings()) == loaded


def test_a_reply_that_grows_past_the_limit_is_no_cause(load, checkpoint, warnings):
    load(checkpoint, groups=GROUPS).generate(tiny.prompt(LIMIT), max_tokens=8, min_tokens=8)
    assert not warnings()


@pytest.mark.parametrize(("tokens", "slow"), [(128, False), (129, True), (160, True)])
def test_a_cache_warns_if_no_chunk_can_follow_it(load, checkpoint, warnings, tokens, slow):
    llm = load(checkpoint, groups=GROUPS)
    system = system_prompt(llm, tokens)
    llm.precompute(system=system)
    assert [f"cache has {tokens} tokens" in message for message in warnings()] == [True] * slow
    reply = llm.chat([{"role": "system", "content": system}, *user("When is the next boat?")], max_tokens=1)
    assert (reply.stats.prefill_passes == 0) == slow


def test_a_build_without_prefill_says_so_for_a_real_prompt(checkpoint):
    done = axllm("generate", checkpoint, "Hello", "--groups", "16:255", "--max-tokens", 1)
    assert done.stderr.count("no prefill groups") == 1
    assert "has 1 tokens" not in done.stderr


def test_an_imported_cache_warns(card, checkpoint, tmp_path):
    model = compile_model(checkpoint, tmp_path / "model", GROUPS)
    (tmp_path / "long.txt").write_text("7" * 150)
    axllm("cache", "export", model, "out", "--format", "cpp", "--system-file", "long.txt")
    assert "one token at a time" in axllm("cache", "import", model, "out").stderr
