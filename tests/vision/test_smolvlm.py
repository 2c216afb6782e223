"""SmolVLM and SmolVLM2 against transformers and its processors, whose values tools/record_smolvlm.py recorded."""

import json

import numpy as np
import pytest

from axllm import ModelError
from axllm.model.folder import describe
from axllm.sim.encoders import open_sim_encoder
from tests.support import ROOT, slow, smolvlm
from tests.support.emulator.models import compile_model
from tests.support.sharing import with_cheap_chunks

RECORDED = json.loads((ROOT / "tests/data/smolvlm.json").read_text())
GROUPS = "128:1023:0,128,384,768"
IMAGE_TOKEN = 49190
GREEDY = {"temperature": 0, "logprobs": 20}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return {name: smolvlm.write_checkpoint(tmp_path_factory.mktemp("small") / "tiny", name) for name in smolvlm.HUB_IDS}


def assert_reply(reply, steps, tolerance):
    """The last recorded step may be a near tie, so there only the probabilities count."""
    assert reply.token_ids[: len(steps) - 1] == [step["ids"][0] for step in steps[:-1]]
    for found, step in zip(reply.logprobs, steps, strict=False):
        top = {item.token_id: item.logprob for item in found.top}
        np.testing.assert_allclose([top[token] for token in step["ids"]], step["logprobs"], atol=tolerance, rtol=0)


def check_chats(llm, family, replies, tolerance):
    chats = smolvlm.chats(family)
    for name, steps in replies.items():
        assert llm.render(chats[name]) == RECORDED[f"{family} ids"][name], name
        assert_reply(llm.chat(chats[name], max_tokens=len(steps), **GREEDY), steps, tolerance)


def check_together(llm, family, replies, names, tolerance):
    chats = smolvlm.chats(family)
    llm.reset()
    together = with_cheap_chunks(llm).chat_many([chats[name] for name in names], max_tokens=6, **GREEDY)
    for name, reply in zip(names, together, strict=True):
        assert_reply(reply, replies[name], tolerance)
    assert any(reply.stats.decode_passes < len(reply.token_ids) - 1 for reply in together), "no pass was shared"


def encode_first_tile(checkpoint, family):
    encoder = open_sim_encoder(describe(checkpoint, "", None, None, lambda: None))
    (rows,) = encoder.load()(np.array(smolvlm.house(smolvlm.SIDES[family]))[None, :512, :512])
    assert [(x.shape, x.dtype) for x in encoder.tensors.outputs] == [(rows.shape, rows.dtype)]
    return rows[0]


def test_a_picture_lies_across_a_chunk_edge():
    assert RECORDED["SmolVLM ids"]["across a chunk edge"][127:129] == [IMAGE_TOKEN] * 2


@pytest.mark.parametrize("family", smolvlm.HUB_IDS)
def test_the_encoder_alone(small, family):
    rows = encode_first_tile(small[family], family)
    np.testing.assert_allclose(rows[:, :2], RECORDED[f"small {family}"]["first tile"], atol=2e-4, rtol=0)


@slow
@pytest.mark.parametrize("family", smolvlm.HUB_IDS)
def test_the_real_encoder_alone(family):
    rows = encode_first_tile(smolvlm.download(family), family)
    np.testing.assert_allclose(rows[:, :2], RECORDED[family]["first tile"], atol=0.01, rtol=0)


@pytest.mark.parametrize("family", smolvlm.HUB_IDS)
def test_small_checkpoints(backend, small, family):
    llm, replies = backend(small[family], GROUPS), RECORDED[f"small {family}"]["replies"]
    check_chats(llm, family, replies, 0.1)
    check_together(llm, family, replies, ["one picture", "across a chunk edge", "text alone"], 0.1)


@slow
def test_the_real_model(driver, load, tmp_path):
    llm = load(compile_model(smolvlm.download("SmolVLM"), tmp_path / "build", GROUPS, prefix="llama"))
    replies = RECORDED["SmolVLM"]["replies"]
    check_chats(llm, "SmolVLM", replies, 0.3)
    check_together(llm, "SmolVLM", replies, ["one picture", "text alone"], 0.3)
    assert driver["encodes"] == 2

    # The space after "Assistant:" is the template's. Left in the reply, it would come back doubled.
    question = smolvlm.chats("SmolVLM")["one picture"]
    first = llm.chat(question, max_tokens=4, temperature=0)
    later = llm.chat([*question, first.message, smolvlm.turn("user", "Why?")], max_tokens=1)
    assert first.text == first.text.lstrip()
    assert later.usage.cached_tokens >= first.usage.prompt_tokens + 3


@slow
@pytest.mark.parametrize("family", smolvlm.HUB_IDS)
def test_the_real_models_on_the_simulator(load, family):
    check_chats(load(smolvlm.HUB_IDS[family]), family, RECORDED[family]["replies"], 0.3)


@pytest.mark.parametrize(("family", "tiles"), [("SmolVLM", 1), ("SmolVLM2", 5)])
def test_a_follow_up_costs_no_encoder_call_and_one_prefill_pass(driver, load, small, family, tiles, tmp_path):
    llm = with_cheap_chunks(load(compile_model(small[family], tmp_path / "build", GROUPS, prefix="llama")))
    first = llm.chat(smolvlm.chats(family)["one picture"], max_tokens=1)
    assert driver["encodes"] == tiles
    driver["prefills"] = 0
    later = llm.chat(smolvlm.chats(family)["a follow-up"], max_tokens=1)
    assert (driver["encodes"], driver["prefills"]) == (tiles, len(llm.engine.model.layers))
    assert later.usage.cached_tokens == first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "quick_gelu"}, "quick_gelu"),
        ({"image_size": 496}, "uneven"),
        ({"num_attention_heads": 5}, "uneven"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"intermediate_size": 41}, "fc1"),
    ],
)
def test_a_wrong_vision_config_is_named_and_text_still_works(load, tmp_path, change, message):
    path = smolvlm.write_checkpoint(tmp_path / "model", "SmolVLM") / "config.json"
    config = json.loads(path.read_text())
    config["vision_config"] |= change
    path.write_text(json.dumps(config))
    llm = load(path.parent)
    with pytest.raises(ModelError, match=message):
        llm.chat(smolvlm.chats("SmolVLM")["one picture"])
    check_chats(llm, "SmolVLM", {"text alone": RECORDED["small SmolVLM"]["replies"]["text alone"]}, 0.1)
