"""`Embedder`: its vectors against transformers', what they cost, and bad input."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file

from axllm import LLM, AxllmError, ContextOverflowError, DeviceError, Embedder, InputError, ModelError
from axllm.runtime.costs import Costs
from axllm.scheduler.scoring import Pooling
from axllm.sim.sessions import PostSession
from tests.support import ROOT, axllm, fake_axengine, runs_on, tiny
from tests.support.embedding_models import END, INSTRUCTION, TEXTS, embedding_build, write_embedding_checkpoint
from tests.support.emulator import MASK_FAULTS
from tests.support.emulator.models import SMALL, compile_model

RECORDED = json.loads((ROOT / "tests/data/vectors.json").read_text())
LAYERS = tiny.BASE["num_hidden_layers"]
WIDE = "128:1023:0,128,512"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_embedding_checkpoint(tmp_path_factory.mktemp("published") / "small")


@pytest.fixture
def embedder(use_driver):
    """Embedder(...), closed after the test."""
    with ExitStack() as opened:
        yield lambda *arguments, **settings: opened.enter_context(Embedder(*arguments, **settings))


@pytest.fixture
def small(embedder, published):
    return embedder(published, groups=SMALL)


@pytest.fixture(params=["sim", "chip", "card", "axengine"])
def on_each_backend(request, use_driver, embedder, tmp_path, monkeypatch):
    """Opens a checkpoint, or the build that `compile_` makes of it."""
    if request.param == "axengine":
        monkeypatch.setitem(sys.modules, "axengine", fake_axengine)
    elif request.param != "sim":
        use_driver(request.param)

    def open_(checkpoint, compile_, groups=SMALL, **settings):
        if request.param == "sim":
            return embedder(checkpoint, groups=groups)
        return embedder(compile_(checkpoint, tmp_path / "build", groups), **settings)

    return open_


def distance(vectors, expected):
    assert np.shape(vectors) == np.shape(expected)
    return np.linalg.norm(vectors - np.array(expected), axis=-1).max()


def test_small_qwen3_matches_transformers(on_each_backend, published, caplog):
    model = on_each_backend(published, embedding_build)
    vectors = model.encode(TEXTS)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert distance(vectors, RECORDED["qwen3"]) < 0.03
    assert distance(model.encode(TEXTS[1], instruction=INSTRUCTION), RECORDED["query"]) < 0.03
    assert distance(model.encode(""), RECORDED["empty"]) < 0.03
    assert not caplog.text


@runs_on("on_each_backend", ["sim", "card"], when_slow=["chip", "axengine"])
def test_smollm2_matches_transformers(on_each_backend, smol):
    model = on_each_backend(smol, compile_model, "64:255:0,64", tokenizer=smol)
    assert distance(model.encode(TEXTS), RECORDED["smol"]) < 0.03


def test_a_vector_does_not_depend_on_its_neighbours(on_each_backend, published):
    model = on_each_backend(published, embedding_build)
    lengths = [3, 0, 15, 16, 1, 1, 254, 40, 5, 5, 130, 7, 2, 17, 9, 0]
    texts = [tiny.prompt(length, seed % 3) for seed, length in enumerate(lengths)]
    alone = np.concatenate([model.encode([text]) for text in texts])
    assert distance(model.encode(texts), alone) < 0.02
    assert distance(model.encode(texts[::-1]), alone[::-1]) < 0.02


@pytest.mark.parametrize("family", ["gemma3_text", "recurrent"])
def test_families_whose_norm_adds_one(family, card, embedder, tmp_path):
    source = tmp_path / "source"
    tiny.write_hybrid(source) if family == "recurrent" else tiny.write_checkpoint(source, family)
    simulated = embedder(source, groups=SMALL)
    alone = [simulated.encode(text) for text in TEXTS]
    assert distance(embedder(compile_model(source, "build"), tokenizer=source).encode(TEXTS), alone) < 0.03


@pytest.mark.parametrize("fault", MASK_FAULTS)
def test_texts_take_turns_where_masks_fail(fault, card, embedder, published):
    card[fault] = 1
    assert distance(embedder(embedding_build(published, "build")).encode(TEXTS), RECORDED["qwen3"]) < 0.03


@pytest.mark.parametrize("chunk_steps", [2, 1000])
def test_forty_texts_share_a_few_passes(chunk_steps, driver, embedder, published, monkeypatch):
    monkeypatch.setattr(Costs, "measured", lambda self, shape: chunk_steps if shape.rows > 1 else 1)
    model = embedder(embedding_build(published, "build", WIDE))
    texts = [tiny.prompt(11, seed) for seed in range(40)]  # the end token is the twelfth
    driver.zero_counts()
    model.encode(texts)
    assert [driver[name] for name in ("prefills", "decodes", "posts")] == [4 * LAYERS, 0, 0]
    assert driver["to_host"] <= 40 * 12 * model.dimensions * 2  # the hidden rows, once
    driver.zero_counts()
    for text in texts:
        model.encode([text])
    assert [driver[name] for name in ("prefills", "decodes", "posts")] == [40 * LAYERS, 0, 0]


def test_only_a_few_texts_are_held_at_a_time(small, monkeypatch, tmp_path):
    held, advance = [], Pooling.advance
    monkeypatch.setattr(
        Pooling, "advance", lambda task, *rest: held.append(len(task.sequences)) or advance(task, *rest)
    )
    small.encode(tiny.prompt(3, seed) for seed in range(300))
    assert len(held) == 300
    assert max(held) <= 12
    assert not any((tmp_path / "kv").iterdir())


def test_the_norm_comes_from_an_output_as_wide_as_a_row(device, embedder, published):
    model = embedder(embedding_build(published, "build", norm_output="output"))
    assert distance(model.encode(TEXTS), RECORDED["qwen3"]) < 0.03


def test_without_a_post_model_the_norm_comes_from_the_checkpoint(device, embedder, published):
    build = embedding_build(published, "build", norm_output=None)
    assert distance(embedder(build, tokenizer=published).encode(TEXTS), RECORDED["qwen3"]) < 0.03


def test_a_build_without_its_norm_is_refused_unless_that_is_asked_for(card, embedder, published):
    build = embedding_build(published, "build", norm_output=None)
    with pytest.raises(ModelError, match=r"does not hold its final norm.*final_norm=False"):
        embedder(build)
    with pytest.raises(ModelError, match="was not compiled from the checkpoint"):
        embedder(build, tokenizer=write_embedding_checkpoint("other", seed=1))
    normed = np.array(RECORDED["qwen3"]) / load_file(published / "model.safetensors")["norm.weight"]
    expected = normed / np.linalg.norm(normed, axis=1, keepdims=True)
    for model in (build, published):
        assert distance(embedder(model, final_norm=False).encode(TEXTS), expected) < 0.03


def test_a_chat_model_cannot_leave_its_norm_out(checkpoint):
    with pytest.raises(InputError, match="only for embeddings"):
        LLM(checkpoint, final_norm=False)


def test_a_post_model_with_only_logits_is_not_loaded(card, embedder, compiled, checkpoint):
    embedder(compiled, tokenizer=checkpoint)
    assert card["models"] == LAYERS


def test_dimensions_keep_the_first_values(small):
    first = np.array(RECORDED["qwen3"])[:, :32]
    assert distance(small.encode(TEXTS, dimensions=32), first / np.linalg.norm(first, axis=1)[:, None]) < 0.03
    assert small.encode([], dimensions=32).shape == (0, 32)
    assert small.encode([]).shape == (0, small.dimensions)


def test_a_long_text_is_refused_before_any_work_or_cut(card, embedder, published):
    model, ids = embedder(embedding_build(published, "build")), tiny.prompt(300)
    card.zero_counts()
    with pytest.raises(ContextOverflowError, match="index 100 has 301 tokens, but the context holds 255"):
        model.encode(["red"] * 100 + [ids])
    with pytest.raises(ContextOverflowError, match="at least"):
        model.encode("7" * 1_000_000)
    assert card["prefills"] == 0
    cut = model.encode_with_counts([ids, "7" * 1_000_000, "red"], truncate=True)
    assert cut.token_counts.tolist() == [255, 255, 2]
    assert distance(cut.vectors, model.encode([ids[:254], "7" * 254, "red"])) < 0.02


def test_ids_and_text_agree_and_control_tokens_stay_text(small):
    text, end = f"渡船 {END} red", tiny.tokenizer().token_to_id(END)
    ids = small.tokenize(text)
    assert end not in ids
    assert small.detokenize(ids) == text
    assert distance(small.encode([ids, [*ids, end], np.array(ids)]), [small.encode(text)] * 3) < 0.02


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (None, {}, "a list of strings"),
        (b"red", {}, "a list of strings"),
        ({"red", "blue"}, {}, "a list of strings"),
        (["red", None], {}, "index 1"),
        ([1, 2], {}, "index 0"),
        ([[tiny.VOCAB]], {}, "this model's token ids"),
        (["\ud800"], {}, "Unicode"),
        ([], {"dimensions": 65}, "from 1 to 64"),
        ("red", {"dimensions": True}, "from 1 to 64"),
        ("red", {"instruction": 1}, "instruction"),
        ("red", {"instruction": "7" * 300, "truncate": True}, "no room"),
        ("red", {"truncate": "no"}, "truncate"),
        ("red", {"progress": 1}, "progress"),
    ],
)
def test_bad_input(small, texts, options, cause):
    with pytest.raises(InputError, match=cause):
        small.encode(texts, **options)


def test_a_model_without_an_end_token_refuses_an_empty_text(embedder, checkpoint):
    with pytest.raises(InputError, match="index 1 is empty"):
        embedder(checkpoint).encode(["red", ""])


def test_progress_cancel_and_close(small):
    seen, cancel = [], threading.Event()
    small.encode(TEXTS, progress=lambda *counts: seen.append(counts))
    assert seen == [(done + 1, len(TEXTS)) for done in range(len(TEXTS))]
    with pytest.raises(AxllmError, match="cancelled after 8 of 100"):
        small.encode(["red"] * 100, progress=lambda *counts: cancel.set(), cancel=cancel)
    assert distance(small.encode(TEXTS), RECORDED["qwen3"]) < 0.03
    small.close()
    with pytest.raises(AxllmError, match="closed"):
        small.encode("red")


def test_a_failed_pass_spoils_no_later_call(driver, embedder, published):
    model = embedder(embedding_build(published, "build"))
    driver.fail(driver.execute, after=10)
    with pytest.raises(DeviceError):
        model.encode(TEXTS)
    driver.fail("")
    assert distance(model.encode(TEXTS), RECORDED["qwen3"]) < 0.03


def test_threads_and_a_chat_model_share_one_device(driver, embedder, load, published, compiled):
    llm, model = load(compiled), embedder(embedding_build(published, "build"))

    def reply():
        llm.reset()
        return llm.generate(tiny.prompt(16), max_tokens=20, ignore_eos=True, speculate=False).token_ids

    alone = reply()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(model.encode, TEXTS) for _ in range(3)]
        assert reply() == alone
    assert max(distance(call.result(), RECORDED["qwen3"]) for call in calls) < 0.03
    model.close()
    assert reply() == alone


def test_what_does_not_apply_is_refused(card, published, tmp_path):
    for model in (published, embedding_build(published, "build")):
        with pytest.raises(ModelError, match="Use Embedder"):
            LLM(model)
    with pytest.raises(InputError, match="Unknown setting 'adapters'"):
        Embedder(published, adapters={"polite": "folder"})
    other = shutil.copytree(published, tmp_path / "other")
    (other / "1_Pooling").mkdir()
    (other / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (other / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(ModelError, match="needs mean_tokens pooling and a Dense module"):
        Embedder(other)


def test_inspect_and_doctor_take_a_build_without_a_post_model(drivers, published):
    build, env = embedding_build(published, "build", norm_output=None), drivers["card"].environment()
    for settings in ({}, env):
        files = json.loads(axllm("inspect", build, "--json", env=settings).stdout)["files"]
        assert (len(files["layers"]), "post" in files) == (LAYERS, False)
    assert "every layer matches" in axllm("doctor", build, "--reference", published, env=env).stdout


def test_a_post_model_that_is_more_than_a_norm_is_refused(published, monkeypatch):
    norm = PostSession.__call__
    monkeypatch.setattr(PostSession, "__call__", lambda self, row: norm(self, row)[:, ::-1])
    with pytest.raises(ModelError, match="does not compute an RMS norm"):
        Embedder(published)
