"""What a caller asks for beats the defaults of a model, a conversation and a command's flags."""

import json
from pathlib import Path

import pytest

from axllm import InputError
from axllm.base.options import check_options
from tests.support import axllm, tiny, user

QWEN2_VL = {"top_k": 1, "top_p": 0.001, "temperature": 0.01}


def distinct(reply):
    return len({tuple(choice.token_ids) for choice in reply.choices})


def test_sampling_beats_a_folders_greedy_default(load, tmp_path):
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    llm, options = load(folder), {"n": 4, "max_tokens": 6, "seed": 0}
    reply = llm.chat(user("Hi"), temperature=1.5, **options)
    assert distinct(reply) == 4
    unfiltered = llm.chat(user("Hi"), temperature=1.5, top_k=0, **options)
    assert [x.token_ids for x in reply.choices] == [x.token_ids for x in unfiltered.choices]
    assert distinct(llm.chat(user("Hi"), temperature=1.5, top_k=1, **options)) == 1


def test_a_turn_beats_the_conversations_greedy_default(sim):
    assert distinct(sim.conversation(top_k=1, max_tokens=6).send("Hi", temperature=1.5, n=4, seed=0)) == 4


def test_a_row_beats_the_flags_greedy_default(checkpoint):
    Path("in.jsonl").write_text("".join(f'{{"prompt": "Hi", "temperature": 50, "seed": {x}}}\n' for x in range(3)))
    axllm("batch", checkpoint, "in.jsonl", "-o", "out.jsonl", "--top-k", 1, "--max-tokens", 8)
    assert len({json.loads(line)["predict"] for line in Path("out.jsonl").read_bytes().splitlines()}) == 3


@pytest.mark.parametrize(
    ("given", "defaults", "expected"),
    [
        ({"top_p": 0.9}, {"top_k": 1}, {"top_p": 0.9, "top_k": 0}),
        ({"temperature": 0.7}, QWEN2_VL, {"temperature": 0.7, "top_k": 0, "top_p": 1}),
        ({"top_k": 40}, {"temperature": 1e-6}, {"temperature": 1}),
        ({"n": 3}, {"temperature": 0}, {"temperature": 1}),
        ({"temperature": 1.5}, {"top_k": 20, "top_p": 0.8}, {"top_k": 20, "top_p": 0.8}),
        ({"temperature": 1.5}, {"beam_width": 3}, {"beam_width": None}),
        ({"n": 2}, {"beam_width": 3}, {"beam_width": 3}),
        ({"temperature": 0, "top_p": 0.9}, {"beam_width": 3}, {"beam_width": 3}),
        ({"temperature": 0, "n": 2}, {"temperature": 0.7}, {"temperature": 0}),
        ({"top_p": 1, "top_k": 0, "temperature": None}, {"temperature": 0}, {"temperature": 0}),
        ({"max_tokens": 3}, {"min_tokens": 10}, {"max_tokens": 3, "min_tokens": 3}),
    ],
)
def test_which_defaults_give_way(given, defaults, expected):
    options = check_options(given, defaults)
    assert {name: getattr(options, name) for name in expected} == expected


def test_none_means_the_conversations_value(scripted):
    talk = scripted("red green blue").conversation(max_tokens=2, facts="Late.")
    assert talk.send("Hello", max_tokens=None, facts=None).text == "red green"
    assert talk.messages[0]["content"] == "Late.\n\nHello"
    with pytest.raises(InputError, match="Unknown option 'max_token'"):
        talk.send("Hello", max_token=None)
