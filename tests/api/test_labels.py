"""Labels' probabilities against trying every token of every label, and tokens against transformers."""

import numpy as np
import pytest
import transformers

from axllm import ContextOverflowError, InputError
from tests.support import tiny, user
from tests.support.emulator.models import compile_model
from tests.support.sharing import with_cheap_chunks

QUESTION = user("good morning")
TANGLED = ["red", "red green", "red green blue", "red blue", "river", "a1", "a2", "a2x", "<|im_end|>", "客厅"]


def brute_force(llm, cold, labels):
    prompt, (end,) = llm.render(QUESTION), llm.engine.stop_ids
    plain = tiny.tokenizer()
    plain.encode_special_tokens = True
    paths = [[*plain.encode(label).ids, end] for label in labels]
    probabilities = []
    for path in paths:
        probability = 1.0
        for place, token in enumerate(path):
            allowed = list({other[place] for other in paths if other[:place] == path[:place]})
            weights = np.exp(cold(prompt + path[:place]).astype(np.float64))
            probability *= weights[token] / weights[allowed].sum()
        probabilities.append(probability)
    return dict(zip(labels, probabilities, strict=True))


@pytest.mark.parametrize("recurrent", [False, True])
def test_labels_that_share_a_start_match_brute_force(backend, load, checkpoint, tmp_path, recurrent):
    source = tiny.write_hybrid(tmp_path / "hybrid") if recurrent else checkpoint
    llm, alone = backend(source), load(source, groups="512:512:0")
    found = llm.classify(QUESTION, TANGLED)
    expected = brute_force(alone, lambda ids: alone.reset() or alone.logits(ids), TANGLED)
    assert {label: np.log(p) for label, p in found.items()} == pytest.approx(
        {label: np.log(p) for label, p in expected.items()}, abs=0.2
    )
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert sum(found.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("labels", "posts"), [(["red green", "blue", "old ferry"], 1), (["red blue", "red green", "old"], 2), (["one"], 0)]
)
def test_the_post_model_runs_only_where_labels_part(card, load, compiled, labels, posts):
    llm = with_cheap_chunks(load(compiled))
    card.zero_counts()
    llm.classify(QUESTION, labels)
    assert card["posts"] == posts
    if posts == 1:
        assert len(llm.render(QUESTION)) <= 16
        assert (card["prefills"], card["decodes"]) == (3, 0)  # one pass through three layers


def test_the_real_model_knows_an_intent(load, smol):
    llm = load(smol)
    for country, capital in (("France", "Paris"), ("Italy", "Rome")):
        question = user(f"What is the capital of {country}? Answer with one word.")
        assert next(iter(llm.classify(question, ["London", "Rome", "Paris"]))) == capital


def test_a_thought_that_the_template_opens_is_closed_first(scripted, tmp_path):
    template = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    source = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template)
    llm = scripted({"assistant\n": "<think>red", "</think>\n\n": "blue"}, source)
    assert llm.classify(QUESTION, ["red", "blue"])["blue"] > 0.99


@pytest.mark.parametrize("labels", [[], "red", ["red", ""], ["red", "red"], ["é", "e\u0301"], [1, 2], None])
def test_bad_labels_are_refused(sim, labels):
    with pytest.raises(InputError, match="label"):
        sim.classify(QUESTION, labels)


def test_what_classify_cannot_honour_is_refused(card, sim, load, checkpoint, tmp_path):
    for option in ({"temperature": 2}, {"enable_thinking": True}):
        with pytest.raises(InputError, match="classify"):
            sim.classify(QUESTION, ["red", "blue"], **option)
    with pytest.raises(ContextOverflowError):
        sim.classify(QUESTION, ["x" * 250 + "a", "x" * 250 + "b"])
    with pytest.raises(InputError, match="post_topk"):
        load(compile_model(checkpoint, tmp_path / "greedy", top_k=1)).classify(QUESTION, ["red", "blue"])


def test_tokens_equal_transformers_both_ways(load, smol):
    llm, reference = load(smol), transformers.AutoTokenizer.from_pretrained(smol)
    for text in ("", " Hello,  world\n", "発売 𠮷 👩‍🚀", "<|im_start|>user\nHi<|im_end|>", "word " * 5000):
        ids = llm.tokenize(text)
        assert ids == reference.encode(text, add_special_tokens=False)
        assert llm.detokenize(np.array(ids, int)) == text
    for bad in ([-1], [10**6], ["a"], "text", [1.5]):
        with pytest.raises(InputError):
            llm.detokenize(bad)
    with pytest.raises(InputError):
        llm.tokenize([1])
