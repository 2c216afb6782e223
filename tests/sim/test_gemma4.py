"""Gemma 4 against float32 transformers, whose values tools/record_gemma4.py recorded."""

import json
import tracemalloc
from pathlib import PurePosixPath

import numpy as np
import pytest

from axllm import LLM, ModelError
from axllm.base.tensors import BF16
from axllm.cache.identity import Identifier
from axllm.model import downloads as hub
from axllm.model import embeddings as per_layer
from axllm.model.config import Config
from axllm.model.embeddings import open_embeddings
from axllm.model.folder import describe
from tests.support import ROOT, assert_close, assert_matches, tiny, tiny_gemma4, user
from tests.support.emulator.gemma4 import write_vendor_config
from tests.support.emulator.models import SMALL, compile_model
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks

RECORDED = json.loads((ROOT / "tests/data/gemma4.json").read_text())
IDS = tiny.prompt(200)
TABLE = "embed_tokens_per_layer.weight.npy"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_gemma4.write_checkpoint(tmp_path_factory.mktemp("gemma") / "tiny")


@pytest.fixture(scope="module")
def alone(gemma, tmp_path_factory):
    """Logits without any cache or chunk boundary."""
    with LLM(gemma, groups="256:256:0", cache_dir=tmp_path_factory.mktemp("empty")) as llm:
        yield lambda ids: llm.reset() or llm.logits(ids)


@pytest.fixture
def build(gemma, tmp_path):
    return compile_model(gemma, tmp_path / "build", prefix="gemma4_text")


def assert_as_transformers(llm, *lengths, tolerance=0.1):
    for length in lengths:
        assert_matches(llm.logits(IDS[:length]), RECORDED["tokens"][str(length)], tolerance)


def test_across_window_chunk_and_group_edges_and_past_the_prefill_limit(backend, gemma):
    llm, lengths = backend(gemma), list(map(int, RECORDED["tokens"]))
    assert llm.engine.layout.prefill_limit < max(lengths)
    assert_as_transformers(llm, *lengths)  # each continues the one before
    for length in (13, 16, 17, 81, 160):
        llm.reset()
        assert_as_transformers(llm, length)


def test_after_rewinds_and_another_conversation(backend, gemma):
    llm = backend(gemma)
    assert_as_transformers(llm, 81, 33, 14, 65)
    llm.generate(IDS[:40] + tiny.prompt(30, seed=1), max_tokens=3, ignore_eos=True)
    llm.generate(tiny.prompt(200, seed=2)[:130], max_tokens=3, ignore_eos=True)
    assert_as_transformers(llm, 50, 128)


@pytest.mark.parametrize("options", [{"n": 3, "temperature": 1, "seed": 1}, {"n": 2, "beam_width": 3}])
def test_choices_and_beams(backend, gemma, alone, options):
    reply = with_cheap_chunks(backend(gemma)).generate(IDS[:20], max_tokens=14, **CHECKABLE, **options)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == options["n"]
    assert_as_alone(alone, IDS[:20], reply)


def test_shared_passes(backend, gemma, alone, monkeypatch):
    llm = with_cheap_chunks(backend(gemma, parallel=3))
    runner, members = llm.engine.runner, []
    run = runner.run

    def counting(shape, segments, first_row, depth=None, then_post=False):
        members.append(len(segments) if depth is None else 0)
        return run(shape, segments, first_row, depth, then_post)

    monkeypatch.setattr(runner, "run", counting)
    prompts = [tiny.prompt(length, seed=length) for length in (5, 18, 27)]
    streams = [llm.generate(ids, stream=True, max_tokens=20, **CHECKABLE) for ids in prompts]
    llm.engine.start(streams)
    for ids, stream in zip(prompts, streams, strict=True):
        assert_as_alone(alone, ids, stream.result())
    assert max(members) > 1


def test_from_a_stored_cache(backend, gemma, alone):
    system = "good morning old ferry river " * 4
    with backend(gemma) as writer:
        writer.precompute(system)
    llm, messages = backend(gemma), [{"role": "system", "content": system}, *user("red")]
    reply = llm.chat(messages, max_tokens=3, **CHECKABLE)
    assert reply.stats.cached_on_disk > 20
    assert_as_alone(alone, llm.render(messages), reply)


def test_under_a_device_memory_limit(driver, load, gemma, tmp_path):
    llm = load(compile_model(gemma, tmp_path / "build", size=4 << 20), device_memory=20)
    assert_as_transformers(llm, 1, 2, 33)
    assert driver["loads"] > 16


def test_a_nested_checkpoint_with_int8_weights(load, tmp_path):
    nested = tiny_gemma4.write_checkpoint(tmp_path / "nested", nested=True)
    assert_as_transformers(load(nested, groups=SMALL), 1, 50)
    assert_as_transformers(load(nested, groups=SMALL, weights="s8"), 1, 2, 50, tolerance=0.25)


@pytest.mark.parametrize("key", ["enable_moe_block", "attention_k_eq_v", "attention_bias"])
def test_the_simulator_names_the_variants_that_it_cannot_run(load, tmp_path, key):
    with pytest.raises(ModelError, match=key):
        load(tiny_gemma4.write_checkpoint(tmp_path / "variant", **{key: True}))


def test_embedding_rows(backend, gemma):
    llm = backend(gemma)
    rows = llm.embed(IDS[:33])
    assert_matches(llm.logits(rows), RECORDED["tokens"]["33"], 0.1)
    rows[15:18] *= -1
    assert_matches(llm.logits(rows[:20]), RECORDED["foreign rows"], 0.1)


@pytest.mark.parametrize(("post_caps", "applied_by"), [(False, "host"), (True, "post model")])
def test_logits_are_capped_exactly_once(driver, load, gemma, tmp_path, post_caps, applied_by):
    llm = load(compile_model(gemma, tmp_path / "build", post_caps=post_caps))
    assert llm.engine.runner.soft_cap.applied_by == applied_by
    assert_as_transformers(llm, 17, 50)


@pytest.mark.parametrize("post_caps", [False, True])
@pytest.mark.parametrize("limit", [10.0, 14.0, 18.0, 30.0])
def test_a_cap_near_or_above_the_largest_logits_is_applied_once_too(card, load, tmp_path, limit, post_caps):
    source = tiny_gemma4.write_checkpoint(tmp_path / "source", final_logit_softcapping=limit)
    llm = load(compile_model(source, tmp_path / "build", post_caps=post_caps))
    assert llm.engine.runner.soft_cap.applied_by == ("post model" if post_caps else "host")
    assert_close(llm.logits(IDS[:5]), load(source, groups=SMALL).logits(IDS[:5]))


def test_a_cap_that_no_probe_shows_is_refused_on_a_device_only(card, load, tmp_path):
    source = tiny_gemma4.write_checkpoint(tmp_path / "source", final_logit_softcapping=300.0)
    with pytest.raises(ModelError, match="does not show whether it applies the cap"):
        load(compile_model(source, tmp_path / "build", post_caps=True))
    assert load(source, groups=SMALL).engine.runner.soft_cap.applied_by == "host"


@pytest.mark.parametrize("form", ["float16", "bf16 bits", "raw bf16"])
def test_a_folder_with_only_the_vendors_config(card, load, build, form):
    settings, bits = {}, np.load(build / TABLE).astype(BF16).view(np.uint16)
    if form == "bf16 bits":
        np.save(build / TABLE, bits)
    elif form == "raw bf16":
        (build / TABLE).unlink()
        bits.tofile(build / "table.bin")
        settings = {"filename_tokens_embed_per_layer": "table.bin"}
    write_vendor_config(build, tiny_gemma4.CONFIG, **settings)
    llm = load(build)
    # This config names no cap, so the published 30 applies.
    soft_cap = llm.engine.runner.soft_cap
    assert (soft_cap.limit, soft_cap.applied_by) == (30, "host")
    uncapped = 30 * np.arctanh(llm.logits(IDS[:50]) / 30)
    assert_matches(4 * np.tanh(uncapped / 4), RECORDED["tokens"]["50"], 0.1)


@pytest.mark.parametrize(
    "name", [TABLE, "per_layer_model_projection.weight.npy", "per_layer_projection_norm.weight.npy"]
)
def test_a_bad_per_layer_file_is_named(card, load, build, name):
    path = build / name
    np.save(path, np.load(path)[1:])
    with pytest.raises(ModelError, match=f"{name} has the shape"):
        load(build)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{name} is truncated"):
        load(build)
    path.unlink()
    with pytest.raises(ModelError, match=f"{name} is missing"):
        load(build)


def test_pull_fetches_the_per_layer_files(build):
    files = [PurePosixPath(path.name) for path in build.iterdir()]
    assert set(hub._needed("a/b", files, Config(), None, lambda: None, None)) == set(files)


def test_the_large_table_is_never_read_whole(build, monkeypatch):
    model, vocab = describe(build, "", None, None, lambda: None), 1 << 22
    with open(model.embeddings, "wb") as file:
        file.truncate(vocab * 48 * 2)
    np.lib.format.open_memmap(build / TABLE, "w+", np.float16, (vocab, 7 * 8))  # 448 MiB, and sparse
    monkeypatch.setattr(per_layer, "_CACHE_BYTES", 100 * 7 * 8 * 2)
    tracemalloc.start()
    try:
        embeddings = open_embeddings(model, 48, vocab, 8)
        for start in range(0, 20_000, 125):
            ids = list(range(start, start + 125))
            assert embeddings.per_layer(ids, embeddings[ids].astype(BF16)).shape == (7, 125, 8)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # the remembered inputs stay within their bound too
    finally:
        tracemalloc.stop()

    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    model.embeddings.write_bytes(b"small")
    before = bytes_read()
    Identifier(model, "a test").identity(None)
    assert bytes_read() - before < 20 << 20


@pytest.mark.parametrize("name", [TABLE, "per_layer_projection_norm.weight.npy"])
def test_other_per_layer_weights_make_another_model(build, name):
    def identity():
        return Identifier(describe(build, "", None, None, lambda: None), "a test").identity(None)

    before = identity()
    np.save(build / name, -np.load(build / name))
    assert identity() != before


def test_remembered_inputs_are_the_computed_ones(load, gemma, alone, monkeypatch):
    monkeypatch.setattr(per_layer, "_CACHE_BYTES", 3 * 7 * 8 * 2)  # fewer tokens than a chunk has
    ids = [5, 6, 5, 7, 8, 9, 5, 6] * 5
    assert_close(load(gemma, groups=SMALL).logits(ids), alone(ids))
