"""Passes and post calls are spent only where the model has a choice, or on work that a reply will need."""

import json
import threading

import pytest

from axllm import InputError
from tests.support import tiny, user
from tests.support.emulator.models import hollow_model
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks

BUILD = "128:1023:0,256,512,768"
ARGUMENTS = {"room": {"enum": ["kitchen", "porch"]}, "state": {"enum": ["on", "off"]}}
LIGHT = {"name": "set_light", "parameters": {"type": "object", "properties": ARGUMENTS, "required": [*ARGUMENTS]}}
CALL = '<tool_call>\n{"name": "set_light", "arguments": {"room": "porch", "state": "off"}}\n</tool_call>'


def passes(reply):
    return reply.stats.prefill_passes + reply.stats.decode_passes


@pytest.mark.parametrize(("choice", "most"), [("auto", 6), ("required", 5), ("set_light", 4)])
def test_an_enforced_call_pays_only_for_its_choices(scripted, card, choice, most):
    llm, options = with_cheap_chunks(scripted(CALL, groups=BUILD)), {"tools": [LIGHT], "tool_choice": choice}
    llm.prefill(user("Switch the porch light off"), **options)
    card.zero_counts()
    reply = llm.chat(user("Switch the porch light off"), **options)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("set_light", {"room": "porch", "state": "off"})
    ]
    assert reply.usage.completion_tokens == len(reply.token_ids) > 36
    assert passes(reply) == card["posts"] <= most


def test_a_reply_without_any_choice_needs_no_pass(sim):
    schema = {"const": {"on": True}}
    stream = sim.chat(user("Hello"), json_schema=schema, stream=True)
    assert "".join(chunk.text for chunk in stream) == stream.reply.text == '{"on": true}'
    assert (passes(stream.reply), stream.reply.finish_reason) == (0, "stop")
    cut = sim.chat(user("Hello"), json_schema=schema, max_tokens=3)
    assert (len(cut.token_ids), cut.finish_reason) == (3, "length")
    with pytest.raises(InputError, match="No token is left"):
        sim.chat(user("Hello"), json_schema=schema, logit_bias={stream.reply.token_ids[2]: -float("inf")})


@pytest.mark.parametrize("recurrent", [False, True])
def test_skipping_forced_tokens_changes_no_reply(load, checkpoint, tmp_path, recurrent):
    llm = with_cheap_chunks(load(tiny.write_hybrid(tmp_path / "hybrid") if recurrent else checkpoint))
    item = {"type": "object", "properties": ARGUMENTS, "required": [*ARGUMENTS], "additionalProperties": False}
    schema = {"type": "array", "items": item, "minItems": 4, "maxItems": 4}  # its repeats invite drafts
    for seed in range(4):
        prompt = tiny.prompt(20, seed)
        skipping = llm.generate(prompt, json_schema=schema)
        scored = llm.generate(prompt, json_schema=schema, logprobs=True, speculate=False)
        assert json.loads(skipping.text) == json.loads(scored.text)
        assert passes(skipping) < passes(scored) / 3


@pytest.mark.parametrize("kind", [{}, {"logprobs": True}, {"beam_width": 2}])
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "red green"), (50, "red green blue")])
def test_a_thought_is_closed_at_its_budget(scripted, budget, thought, kind):
    llm = scripted({"assistant\n": "<think>red green blue</think>", "</think>": "good morning"})
    reply = llm.chat(user("Hello"), thinking_budget=budget, max_tokens=12, **kind)
    assert (reply.reasoning, reply.text) == (thought, "good morning")


def test_a_budget_of_nothing_closes_a_thought_that_the_template_opened(scripted, tmp_path):
    template = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    source = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template)
    reply = scripted({"assistant\n": "<think>red", "</think>": "blue"}, source).chat(user("Hello"), thinking_budget=0)
    assert (reply.reasoning, reply.text) == ("", "blue")


def test_a_budget_leaves_a_reply_without_a_thought_alone(scripted):
    assert scripted("red green blue").chat(user("Hello"), thinking_budget=1).text == "red green blue"


@pytest.mark.parametrize("recurrent", [False, True])
def test_working_ahead_leaves_only_the_last_words_and_the_tail(backend, checkpoint, tmp_path, recurrent):
    llm = backend(tiny.write_hybrid(tmp_path / "hybrid") if recurrent else checkpoint)
    text = "good morning, when does the old ferry cross the river today"
    expected = llm.chat(user(text), max_tokens=1, logprobs=True).logprobs[0].logprob
    llm.reset()
    held = [llm.prefill(user(text[:end])) for end in (0, 9, 31, 31, len(text) - 2)]
    assert held == sorted(held)
    reply = llm.chat(user(text), max_tokens=1, logprobs=True)
    assert reply.usage.cached_tokens == held[-1] == len(llm.render(user(text.removesuffix(" today")))) - 5
    assert reply.logprobs[0].logprob == pytest.approx(expected, abs=0.1)


def test_working_ahead_samples_nothing_and_repeats_nothing(card, load, compiled):
    llm = load(compiled)
    card.zero_counts()
    assert llm.prefill(user("good morning, old ferry")) > 0
    assert card["posts"] == 0
    card.zero_counts()
    llm.prefill(user("good morning, old ferry"))
    assert card["decodes"] == card["prefills"] == 0


def test_working_ahead_yields_to_a_request(sim, cold):
    reached, request_waits, lengths = threading.Event(), threading.Event(), []

    def progress(done, total):
        lengths.append((done, request.reply is not None or not sim.engine.scheduler._tasks[1:]))
        if done == 16:
            reached.set()
            request_waits.wait(10)

    request = sim.generate(tiny.prompt(20), stream=True, max_tokens=30, **CHECKABLE)
    ahead = threading.Thread(target=sim.prefill, args=[user("0123456789" * 10)], kwargs={"progress": progress})
    ahead.start()
    assert reached.wait(10)
    sim.engine.start([request])
    sim.engine.call(lambda: None)  # by its end, the scheduler has taken the request in
    request_waits.set()
    reply = request.result()
    ahead.join(10)
    assert all(request_is_over for done, request_is_over in lengths if done > 16)
    assert lengths[-1][0] > 90
    assert_as_alone(cold, tiny.prompt(20), reply, every=10)


@pytest.mark.parametrize(("history_cost", "cached"), [(3.0, 0), (2.05, 40)])
def test_a_short_prompt_is_read_afresh_where_that_beats_its_cached_prefix(
    card, load, checkpoint, tmp_path, monkeypatch, history_cost, cached
):
    llm = load(hollow_model(tmp_path / "model", checkpoint, groups="128:1023:0,512", layers=2, hidden=64, vocab=448))
    seconds = {(1, 1023): 1.0, (128, 0): 2.0, (128, 512): history_cost}
    monkeypatch.setattr(llm.engine.runner.costs, "measured", lambda shape: seconds[shape.rows, shape.history])
    llm.logits(tiny.prompt(40))
    reply = llm.generate(tiny.prompt(40) + [7] * 20, max_tokens=1)
    assert (reply.usage.cached_tokens, passes(reply)) == (cached, 1)
