"""Drafts, branches and beams change what a reply costs, and nothing else."""

import json

import pytest

from axllm import InputError, ModelError
from axllm.model.adapters import LORA_INPUTS, PeftAdapter
from tests.support import assert_close, log_softmax, recorded_tasks, slow, tiny, user
from tests.support.emulator.models import compile_model, hollow_model
from tests.support.sharing import with_chunk_cost

IDS = tiny.prompt(60)


@pytest.fixture
def copying(driver, load, checkpoint, tmp_path):
    """A scripted model that repeats its prompt with two edits."""
    llm = load(hollow_model(tmp_path / "model", checkpoint, groups="32:511:0,256", layers=2, hidden=64, vocab=448))
    driver.script([*IDS, *IDS[:25], 301, *IDS[26:40], 302, 303, *IDS[40:], *[llm.engine.stop_ids[0]] * 200])
    return llm


@pytest.mark.parametrize("given", [{}, {"temperature": 1.8, "top_k": 30, "repetition_penalty": 1.1}])
def test_drafts_leave_a_scripted_reply_identical(copying, driver, given):
    with_chunk_cost(copying, 2)
    for seed in range(4):
        plain = copying.generate(IDS, speculate=False, seed=seed, **given)
        copying.reset()
        driver.zero_counts()
        drafted = copying.generate(IDS, seed=seed, **given)
        assert drafted.token_ids == plain.token_ids
        assert (plain.stats.tokens_per_pass, plain.stats.drafted_tokens) == (1, 0)
        assert drafted.stats.tokens_per_pass > 2
        assert drafted.stats.drafted_tokens > drafted.stats.accepted_tokens > 20
        assert driver["posts"] == len(drafted.token_ids)  # never past the first mismatch


def test_no_drafts_where_they_cannot_pay(copying):
    assert with_chunk_cost(copying, 40).generate(IDS).stats.drafted_tokens == 0


@slow
def test_with_the_real_model_drafts_differ_only_at_near_ties(load, smol):
    llm, drafted = load(smol), 0
    for task in recorded_tasks()[:3]:
        ids = llm.render(user(task["prompt"])) + task["reply"][:20]
        reply = llm.generate(ids, max_tokens=24)
        drafted += reply.stats.accepted_tokens
        for place, token in enumerate(reply.token_ids):  # one decode step each
            logits = llm.logits(ids + reply.token_ids[:place])
            assert logits[token] >= logits.max() - 0.3
    assert drafted > 20


def assert_own_logprobs(prompt, choices, cold):
    for choice in choices:
        for place, item in enumerate(choice.logprobs):
            assert_close(item.logprob, log_softmax(cold(prompt + choice.token_ids[:place]))[item.token_id])


def test_branches_advance_together_in_one_cache(backend, cold):
    llm = with_chunk_cost(backend(), 2)
    options = {"n": 4, "temperature": 1, "seed": 0, "max_tokens": 8, "logprobs": True, "ignore_eos": True}
    reply = llm.generate(IDS[:32], **options)
    assert (reply.stats.prefill_passes, reply.stats.decode_passes) == (2 + 7, 0)  # the prompt, and the steps
    assert_own_logprobs(IDS[:32], reply.choices, cold)
    scores = [choice.cumulative_logprob for choice in reply.choices]
    assert scores == sorted(set(scores), reverse=True)
    assert (reply.text, reply.usage.completion_tokens) == (reply.choices[0].text, 32)
    assert llm.generate(IDS[:32], **options | {"n": 1, "best_of": 4}).choices == reply.choices[:1]


def test_branches_copy_no_rows(card, load, compiled):
    llm = with_chunk_cost(load(compiled), 2)
    masks = llm.engine.scheduler.masks
    assert llm.engine.call(lambda: masks.gaps and masks.branches)  # the checks on first use do read rows
    card.zero_counts()
    llm.generate(IDS, beam_width=4, max_tokens=6)
    assert card["to_host"] == card["posts"] * 2 * tiny.VOCAB


@pytest.mark.parametrize("kind", [{"beam_width": 4, "n": 3}, {"n": 4, "temperature": 1, "seed": 3}])
@pytest.mark.parametrize("groups", ["16:100:0,64,100", "16:255:0,64", "16:255:0", "16:255"])
def test_branches_when_room_or_prefill_groups_run_out(load, checkpoint, cold, groups, kind):
    llm = with_chunk_cost(load(checkpoint, groups=groups), 2)
    reply = llm.generate(IDS[:50], max_tokens=50, logprobs=True, ignore_eos=True, **kind)
    assert [len(choice.token_ids) for choice in reply.choices] == [50] * kind["n"]
    assert_own_logprobs(IDS[:50], reply.choices[:2], cold)


def test_branches_with_sliding_windows(load, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "gemma", "gemma3_text")
    llm, fresh = with_chunk_cost(load(folder), 2), load(folder)
    reply = llm.generate(IDS[:10], n=3, temperature=2, seed=0, max_tokens=20, logprobs=True, ignore_eos=True)
    assert llm.engine.scheduler.masks.branches
    assert_own_logprobs(IDS[:10], reply.choices, fresh.logits)


def test_a_device_that_cannot_keep_branches_apart_rewinds(driver, load, compiled, cold, caplog):
    driver["plain_masks"] = 1
    llm = with_chunk_cost(load(compiled), 2)
    reply = llm.generate(IDS[:20], beam_width=3, n=3, max_tokens=6, logprobs=True)
    assert_own_logprobs(IDS[:20], reply.choices, cold)
    assert "rewind" in caplog.text


@pytest.mark.parametrize("kind", [{"n": 3}, {"n": 2, "best_of": 3}, {"n": 2, "beam_width": 3}])
def test_several_choices_stream_by_index(sim, kind):
    stream = sim.generate("Hello", stream=True, max_tokens=6, temperature=1, seed=0, **kind)
    chunks = list(stream)
    texts = ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in range(kind["n"])]
    assert sorted(texts) == sorted(choice.text for choice in stream.reply.choices)
    assert sum(bool(chunk.finish_reason) for chunk in chunks) == kind["n"]
    assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]


def test_the_vendors_packed_adapters_are_uploaded_only_on_a_switch(card, load, checkpoint, cold, tmp_path):
    folder, peft = compile_model(checkpoint, tmp_path / "model", rank=4), tiny.write_adapter(tmp_path / "peft", 1)
    shapes = load(folder).engine.layout.lora
    for layer in range(3):
        matrices = PeftAdapter(peft, 3).matrices(layer, shapes)
        (folder / f"layer_{layer:02}.bf16.bin").write_bytes(b"".join(matrices[x].tobytes() for x in LORA_INPUTS))
    task = {"task_id": "a", "lora_adapter_template_filename": "layer_%02d.bf16.bin"}
    config = {
        "axmodel_num": 3,
        "lora_mode": "matrix_input",
        "shared_weight_adapters": [task],
        "shared_weight_task_id": "a",
    }
    (folder / "config.json").write_text(json.dumps(config))
    llm = load(folder)
    assert_close(llm.logits(IDS), cold(IDS, adapter=peft))
    card.zero_counts()
    llm.logits([*IDS, 1], adapter="a")
    assert card["to_device"] < 1000
    assert_close(llm.logits(IDS, adapter=False), cold(IDS))
    (folder / "layer_01.bf16.bin").write_bytes(b"\0" * 100)
    with pytest.raises(ModelError, match="layer_01"):
        llm.logits(IDS)
    assert_close(llm.logits(IDS, adapter=False), cold(IDS))  # not half of each


def test_adapters_that_do_not_fit(card, load, checkpoint, compiled, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "peft", 1)
    with pytest.raises(ModelError, match="no LoRA inputs"):
        load(compiled).generate("Hello", adapter=adapter)
    llm = load(compile_model(checkpoint, tmp_path / "model", rank=2))
    with pytest.raises(ModelError, match="rank"):
        llm.generate("Hello", adapter=adapter)
    for name in ("nowhere", "~nobody-at-all/x", "x" * 300):
        with pytest.raises(InputError, match=f"No adapter '{name}'"):
            llm.generate("Hello", adapter=name)
    with pytest.raises(ModelError, match="has 3 layers, but this model has 4"):
        load(tiny.write_checkpoint(tmp_path / "deeper", num_hidden_layers=4)).generate("Hello", adapter=adapter)
    for key, value in (("init_lora_weights", "pissa_niter_4"), ("layer_replication", [[0, 2]])):
        (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, key: value}))
        with pytest.raises(ModelError, match=r"pissa|layer_replication"):
            llm.generate("Hello", adapter=adapter)


def test_a_choice_names_the_index_of_its_chunks(sim):
    stream = sim.generate("Hello", n=6, temperature=1, seed=0, max_tokens=5, logprobs=True, stream=True)
    tokens = [(chunk.index, item.token_id) for chunk in stream for item in chunk.logprobs]
    assert [choice.index for choice in stream.reply.choices] != list(range(6))
    for choice in stream.reply.choices:
        assert choice.token_ids == [token for index, token in tokens if index == choice.index]
