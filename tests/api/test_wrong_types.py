"""Arguments that look right but are not get our own error, or work. They never mean something else."""

from typing import get_args

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from axllm import LLM, Embedder, InputError
from axllm.api.settings import Settings
from axllm.base.options import Options
from tests.support import assert_close, tiny, user

WRONG = {
    bool: ["false", "0", "", 2, [False]],
    int: ["8", True, 1.5, float("nan"), float("inf"), [8]],
    float: ["0.5", True, float("nan"), float("inf"), [0.5]],
}


def wrong_values(declared):
    """For each field that is annotated as only a switch or only a number."""
    for name, hint in declared.__annotations__.items():
        kinds = set(get_args(hint) or [hint]) - {type(None)}
        for value in WRONG.get(kinds.pop(), []) if len(kinds) == 1 else []:
            yield name, value


def test_every_switch_and_number_among_the_settings_is_checked(checkpoint):
    cases = list(wrong_values(Settings))
    assert ("trust_remote_code", "false") in cases
    for name, value in cases:
        with pytest.raises(InputError, match=f"^{name} must be"):
            LLM(checkpoint, **{name: value})


def test_so_is_every_one_among_the_options(sim):
    cases = [(name, value) for name, value in wrong_values(Options) if (name, value) != ("logprobs", True)]
    assert ("ignore_eos", "false") in cases
    for name, value in cases:
        with pytest.raises(InputError, match=f"^{name} must be"):
            sim.generate("red", **{name: value})


def test_so_are_the_methods_own_switches(sim):
    for call in (
        lambda value: sim.chat(user("red"), stream=value, max_tokens=1),
        lambda value: sim.generate("red", stream=value, max_tokens=1),
        lambda value: sim.conversation().send("red", stream=value, max_tokens=1),
        lambda value: sim.tokenize("red", add_special_tokens=value),
    ):
        assert type(call(0)) is type(call(None)) is type(call(False))
        for value in [*WRONG[bool], np.ones(2)]:
            with pytest.raises(InputError, match="must be true or false"):
                call(value)


def test_other_arguments_of_a_wrong_kind(sim, checkpoint):
    for call in (
        lambda: LLM(checkpoint, adapters={1: "folder"}),
        lambda: LLM(checkpoint, backend=np.ones(2)),
        lambda: LLM(checkpoint, cache_memory=1e308),
        lambda: LLM(checkpoint, cache_dir="a\0b"),
        lambda: sim.precompute("red", progress=True),
        lambda: sim.classify(user("red"), ["a", "b"], enable_thinking="false"),
        lambda: Embedder(checkpoint).encode(np.array("red")),
    ):
        with pytest.raises(InputError, match="must be"):
            call()


def test_embedding_tokens_leaves_out_bos(load, tmp_path):
    made, bos = tiny.tokenizer(), "<|endoftext|>"
    made.post_processor = TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, made.token_to_id(bos))])
    llm = load(tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), made=made))
    assert len(llm.embed(" green")) == len(llm.embed(llm.tokenize(" green"))) + 1
    joined = np.concatenate([llm.embed("red"), llm.embed(llm.tokenize(" green"))])
    assert np.array_equal(joined, llm.embed(made.encode("red green").ids))
    assert_close(llm.logits(joined), llm.logits("red green"))
    assert llm.embed(llm.tokenize("")).shape == (0, joined.shape[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1, "seed": 0, "frequency_penalty": 1},
        {"penalty_window": 4, "logprobs": 2},
        {"beam_width": 2},
        {"json_schema": {"type": "integer"}},
    ],
)
def test_a_padding_id_in_the_prompt_can_be_penalised(sim, options):
    """The ids repeat, so that drafts copy padding ids too."""
    prompt = [token for token in range(32, 127) for token in (token, tiny.VOCAB - 1)]
    reply = sim.generate(prompt, repetition_penalty=1.3, max_tokens=6, **options)
    assert 0 <= max(reply.token_ids) < tiny.TOKENS
