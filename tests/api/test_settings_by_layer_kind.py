"""Every setting with every kind of layer. None may change the logits beyond rounding."""

from dataclasses import fields

import numpy as np
import pytest

from axllm import LLM, ContextOverflowError, Embedder
from axllm.api.settings import Settings
from tests.support import assert_close, tiny, tiny_gemma4, user
from tests.support.emulator.models import SMALL, compile_model
from tests.support.sharing import CHECKABLE, assert_as_alone

IDS = tiny.prompt(70)
KINDS = {
    "full": tiny.write_checkpoint,
    "sliding": lambda folder: tiny.write_checkpoint(folder, "gemma3_text"),
    "recurrent": tiny.write_hybrid,
    "shared KV": tiny_gemma4.write_checkpoint,
}
ON_A_DEVICE = [
    {"backend": "native"},
    {"build": "p16"},
    {"devices": [1, 0]},
    {"device_memory": 14},
    {"max_context": 100},
    {"skip_check": True},
    {"trust_remote_code": True},
    {"parallel": 1},
    {"progress": max},
    {"cache_dir": "elsewhere"},
    {"cache_memory": 0},
    {"snapshot_memory": 0},
    {"date": "2026-01-31"},
    {"devices": [0, 1], "device_memory": 14, "max_context": 90, "parallel": 2, "cache_memory": 0, "snapshot_memory": 0},
]
ON_THE_SIMULATOR = [{"groups": "16:127,255:0,32"}, {"groups": "16:255"}, {"groups": "16:127:0,128"}, {"weights": "f32"}]
OWN_TESTS = {"tokenizer", "final_norm", "adapters"}  # below
OF_THE_ENCODER = {"encoder", "image_size"}  # no layer sees them


@pytest.fixture(scope="module", params=KINDS)
def source(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="module")
def build(source, tmp_path_factory):
    return compile_model(source, tmp_path_factory.mktemp("build") / "tiny", size=4 << 20)


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    """Logits without any cache, chunk boundary or setting."""
    with LLM(source, groups="128:128:0", cache_dir=tmp_path_factory.mktemp("empty")) as llm:
        yield lambda ids: llm.reset() or llm.logits(ids)


def assert_works(llm, alone):
    assert_close(llm.logits(IDS), alone(IDS))
    chats = [user("red"), user("good morning")]
    for chat, reply in zip(chats, llm.chat_many(chats, max_tokens=2, **CHECKABLE), strict=True):
        assert_as_alone(alone, llm.render(chat), reply)
    assert_close(llm.logits(IDS[:40]), alone(IDS[:40]))


def test_no_setting_is_left_out():
    tried = {name for settings in ON_A_DEVICE + ON_THE_SIMULATOR for name in settings}
    assert tried | OWN_TESTS | OF_THE_ENCODER == {field.name for field in fields(Settings)}


@pytest.mark.parametrize("settings", ON_A_DEVICE, ids=" ".join)
def test_on_a_device(card, load, build, alone, settings):
    assert_works(load(build, **settings), alone)


@pytest.mark.parametrize("settings", ON_THE_SIMULATOR, ids=str)
def test_on_the_simulator(load, source, alone, settings):
    assert_works(load(source, **settings), alone)


@pytest.mark.parametrize("limit", [1, 2, 3, 5, 16, 17, 64])
def test_a_short_context_can_be_filled(card, load, build, alone, limit):
    llm = load(build, max_context=limit)
    assert_close(llm.logits(IDS[:limit]), alone(IDS[:limit]))
    with pytest.raises(ContextOverflowError):
        llm.logits(IDS[: limit + 1])


def test_a_short_context_on_every_backend(backend, source, alone):
    assert_works(backend(source, max_context=72), alone)


def test_int8_weights(load, source, alone):
    assert np.corrcoef(load(source, groups=SMALL, weights="s8").logits(IDS), alone(IDS))[0, 1] > 0.99


@pytest.mark.parametrize("final_norm", [True, False])
def test_embeddings_with_the_checkpoint_as_tokenizer(card, source, build, final_norm):
    texts = [IDS[:40], IDS[:3], IDS[5:9]]
    with Embedder(source, groups=SMALL, final_norm=final_norm) as simulated:
        expected = simulated.encode(texts)
    with Embedder(build, tokenizer=source, max_context=50, final_norm=final_norm) as compiled:
        assert np.linalg.norm(compiled.encode(texts) - expected, axis=1).max() < 0.03


def test_an_adapter_that_is_not_asked_for_changes_nothing(load, source, alone):
    llm = load(source, groups=SMALL, adapters={"polite": tiny.write_adapter("polite", 1)})
    assert_works(llm, alone)
