"""Chunking, prefix reuse and failure: whatever happened before, the logits equal cold."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from axllm import ContextOverflowError, DeviceError, InputError
from axllm.base.tensors import BF16
from axllm.device.contract import read_layout
from axllm.model.axmodel import Tensor, Tensors
from axllm.model.config import LayerKind
from axllm.runtime.costs import Costs
from axllm.sim.sessions import layer_signature
from axllm.sim.stack import group_table
from tests.support import assert_close, tiny, user
from tests.support.emulator.models import compile_model, take_calls
from tests.support.sharing import with_chunk_cost

IDS = tiny.prompt(255)


def passes(reply):
    return reply.stats.prefill_passes, reply.stats.decode_passes


def test_one_wrong_row_would_show(cold):
    assert np.abs(cold([IDS[0], IDS[1] + 1, *IDS[2:30]]) - cold(IDS[:30])).max() > 0.15


def test_every_length_on_every_prefix(backend, cold):
    llm = backend()
    for held in (0, 1, 15, 16, 17):
        for length in (1, 15, 16, 17, 32, 63, 64, 65, 128, 129, 144, 145, 150):
            llm.reset()
            if held:
                llm.logits(IDS[:held])
            assert_close(llm.logits(IDS[: held + length]), cold(IDS[: held + length]))


@pytest.mark.parametrize(
    "groups",
    [
        "128:2559:0,128,256,384",
        "256:4095,2047,8191,6143:0,256,512",
        "320:1023:0",
        "128:1023",
        "64:255:0,64",
        "128:256:0,128,256",  # history and chunk together exceed the context
        ["16:255:0,16,64", "16:63,255:0,128", "16:300:64,0"],  # layers with different lists
    ],
)
def test_real_group_tables(card, load, checkpoint, cold, groups, tmp_path):
    llm = load(compile_model(checkpoint, tmp_path / "model", groups))
    ids = tiny.prompt(400)[: llm.max_context]
    for length in (3, 130, 200, len(ids)):
        assert_close(llm.logits(ids[:length]), cold(ids[:length]))


@pytest.mark.parametrize(("length", "expected"), [(1, (0, 1)), (16, (1, 0)), (17, (1, 1)), (32, (2, 0)), (150, (9, 6))])
def test_no_pass_is_wasted(sim, length, expected):
    assert passes(sim.generate(IDS[:length], max_tokens=1)) == expected


def test_a_turn_on_a_cached_system_prompt_takes_one_pass(backend):
    llm = backend(groups="128:2559:0,512,1024")
    llm.logits(IDS[:200])
    reply = llm.generate(IDS[:230], max_tokens=1)
    assert (reply.usage.cached_tokens, passes(reply)) == (200, (1, 0))


def costs_for(groups, chunk_seconds):
    post = [Tensors([Tensor("input", (1, 1, 8), BF16)], [Tensor("output", (1, 1, 8), BF16)])]
    layout = read_layout([layer_signature(group_table(groups), 8, 8, {})], post, [LayerKind()], None)
    costs = Costs(layout)
    for shape in layout.shapes():
        costs.record(shape, chunk_seconds if shape.rows > 1 else 1)
    return costs


def test_the_planner_follows_measured_costs_and_takes_the_smallest_group():
    def call(costs, history, remaining):
        group, count = costs.next_pass(history, remaining)
        return group.rows, group.history, count

    quick, slow = (costs_for("128:4095,1023:0,512,1024", seconds) for seconds in (1.9, 8))
    assert [call(quick, 100, 2), call(slow, 100, 2), call(slow, 100, 9)] == [(128, 512, 2), (1, 1023, 1), (128, 512, 9)]
    assert [call(slow, 512, 500), call(slow, 513, 500)] == [(128, 512, 128), (128, 1024, 128)]
    assert call(slow, 1000, 500) == (128, 1024, 24)  # so that a whole chunk still fits after it
    assert call(slow, 1025, 500) == (1, 4095, 1)


def test_the_same_prompt_and_then_a_prefix_of_it(backend, cold):
    llm = backend()
    llm.logits(IDS[:40])
    again = llm.generate(IDS[:40], max_tokens=1)
    assert (again.usage.cached_tokens, passes(again)) == (39, (0, 1))
    assert_close(llm.logits(IDS[:40]), cold(IDS[:40]))
    assert_close(llm.logits(IDS[:20]), cold(IDS[:20]))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_at_a_middle_layer_of_the_second_chunk(sim, cold, monkeypatch, error):
    session, calls = sim.engine.runner.stack._sessions[1], iter(range(99))
    run = session.run

    def failing(*arguments, **keywords):
        if next(calls) == 1:
            raise error
        return run(*arguments, **keywords)

    monkeypatch.setattr(session, "run", failing)
    with pytest.raises(DeviceError if error is RuntimeError else error):
        sim.generate(IDS[:48])
    assert sim.generate(IDS[:48], max_tokens=1).usage.cached_tokens == 16
    assert_close(sim.logits(IDS[:50]), cold(IDS[:50]))


def test_a_stream_that_is_closed_early(backend, cold):
    llm = backend()
    with llm.generate(IDS[:20], stream=True, logprobs=True, ignore_eos=True) as stream:
        tokens = [next(stream).logprobs[0].token_id for _ in range(3)]
    assert (stream.reply.token_ids, stream.reply.finish_reason) == (tokens, "cancelled")
    assert_close(llm.logits([*IDS[:20], *tokens, 5]), cold([*IDS[:20], *tokens, 5]))


@pytest.mark.parametrize("ending", [{}, {"max_tokens": 2}, {"stop": "een"}])
def test_turn_two_equals_the_whole_conversation(scripted, ending):
    llm = scripted({"Hello": "red green blue", "morning": "the river"})
    talk = llm.conversation("the system")
    first = talk.send("Hello", **ending)
    ids = llm.render(talk.messages + user("good morning"))
    folder = llm.engine.model.folder
    take_calls(folder)
    assert talk.send("good morning", max_tokens=1).usage.cached_tokens > first.usage.prompt_tokens
    assert take_calls(folder)[-1].sees[-1] == ids


def test_a_template_that_drops_past_reasoning_rewinds_only_that_far(scripted, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    tiny.write_tokenizer(folder, tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    llm = scripted("<think>the river</think>red", folder)
    talk = llm.conversation()
    assert talk.send("Hello").usage.prompt_tokens == talk.send("again").usage.cached_tokens


def test_a_prefix_is_compared_by_ids_and_not_by_text(sim, cold):
    sim.generate("Hel", max_tokens=1)
    assert sim.generate("Hello", max_tokens=1).usage.cached_tokens == 0
    assert_close(sim.logits("Hello"), cold("Hello"))


def test_order_does_not_matter_even_after_a_full_context(backend, cold):
    llm, one, other = backend(), tiny.prompt(30, 1), tiny.prompt(45, 2)
    for ids in (one, other, IDS, other, one):
        assert_close(llm.logits(ids), cold(ids))


def test_the_context_limit(sim):
    with pytest.raises(ContextOverflowError, match=r"256 tokens.*255"):
        sim.generate([*IDS, 1], stream=True)
    assert sim.engine.runner.stack.device_time == 0
    reply = sim.generate(IDS[:250], max_tokens=40960, ignore_eos=True)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 5)
    assert sim.generate(IDS).usage.completion_tokens == 1
    with pytest.raises(ContextOverflowError, match="characters do not fit"):
        sim.chat(user("x" * 5_000_000))


def test_embedding_rows_are_never_matched(backend, cold):
    llm = backend()
    rows = llm.embed(IDS[:40])
    assert_close(llm.logits(rows), cold(IDS[:40]))
    assert_close(llm.logits(llm.embed(IDS[40:80])), cold(IDS[40:80]))
    reply = llm.generate(rows, max_tokens=4, n=2, temperature=1, seed=0)
    assert (reply.usage.cached_tokens, llm.generate(IDS[:40], max_tokens=1).usage.cached_tokens) == (0, 0)
    for bad in (rows[:, :5], rows * np.nan, rows.astype(int), rows[:0], [], [1.5], [-1], [tiny.VOCAB], None):
        with pytest.raises(InputError):
            llm.generate(bad)


@pytest.mark.parametrize("chunk_cost", [1.5, 25], ids=["in a chunk", "in a decode step"])
def test_nan_is_an_error_and_does_not_poison_later_requests(backend, load, tmp_path, chunk_cost):
    source = tiny.write_checkpoint(tmp_path / "source", tie_word_embeddings=False)
    tensors = load_file(source / "model.safetensors")
    tensors["model.embed_tokens.weight"][301] = np.nan
    save_file(tensors, source / "model.safetensors")
    llm = backend(source)
    with_chunk_cost(llm, chunk_cost)
    with pytest.raises(DeviceError, match="NaN"):
        llm.generate([*IDS[:30], 301])
    assert_close(llm.logits(IDS[:20]), load(source, groups="512:512:0").logits(IDS[:20]))


def test_padding_past_the_vocabulary_is_never_chosen(sim, monkeypatch):
    stack, size = sim.engine.runner.stack, tiny.tokenizer().get_vocab_size()
    post = stack.post
    monkeypatch.setattr(stack, "post", lambda row: np.where(np.arange(tiny.VOCAB) < size, post(row).astype("f"), 99))
    assert max(sim.generate("Hello", max_tokens=20, temperature=1).token_ids) < size
