"""Qwen's vision models against transformers and its processors, whose values tools/record_qwen_vision.py recorded."""

import json

import numpy as np
import pytest

from axllm import AxllmError
from axllm.runtime.backends import open_encoder
from tests.support import ROOT
from tests.support import tiny_qwen_vl as tiny
from tests.support.emulator.models import SMALL, compile_model
from tests.support.sharing import with_cheap_chunks

RECORDED = json.loads((ROOT / "tests/data/qwen_vision.json").read_text())
LAYER_PREFIXES = {"qwen3_vl": "qwen3_vl_text", "qwen3_5": "qwen3_5_text", "qwen2_5_vl": "qwen2_5_vl"}
FORCED = {"logit_bias": {ord(tiny.REPLY[0]): 100}, "max_tokens": len(tiny.REPLY), "logprobs": 20, "speculate": False}


@pytest.fixture(scope="module", params=tiny.VISION)
def model_type(request):
    return request.param


@pytest.fixture(scope="module")
def source(model_type, tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp(model_type) / "tiny", model_type)


@pytest.fixture(scope="module")
def build(model_type, source):
    return compile_model(source, source.with_name("build"), prefix=LAYER_PREFIXES[model_type])


@pytest.fixture(params=["sim", "chip", "card"])
def llm(request, use_driver, load, source):
    if request.param == "sim":
        return with_cheap_chunks(load(source, groups=SMALL))
    use_driver(request.param)
    return with_cheap_chunks(load(request.getfixturevalue("build")))


@pytest.fixture
def chats(model_type):
    return tiny.chats(model_type)


def assert_as_recorded(reply, model_type, name):
    recorded = RECORDED[model_type]["chats"][name]
    assert reply.text == tiny.REPLY
    found = [{other.token_id: other.logprob for other in step.top} for step in reply.logprobs]
    logprobs = [[top.get(token, -np.inf) for token in ids] for top, ids in zip(found, recorded["ids"], strict=True)]
    np.testing.assert_allclose(logprobs, recorded["logprobs"], atol=0.12, rtol=0, err_msg=name)


def test_the_encoder_gives_transformers_rows(llm, model_type):
    engine = llm.engine
    outputs = engine.call(lambda: open_encoder(engine.model, engine.runner.stack).run(tiny.patches(model_type)))
    np.testing.assert_allclose([rows[:, :4] for rows in outputs], RECORDED[model_type]["encoder"], atol=1e-4, rtol=0)


def test_token_ids_prefill_and_decode(llm, model_type, chats):
    for name, messages in chats.items():
        assert llm.render(messages) == RECORDED[model_type]["chats"][name]["prompt"], name
        llm.reset()
        reply = llm.chat(messages, **FORCED)
        assert reply.usage.cached_tokens == 0
        assert reply.stats.decode_passes >= len(tiny.REPLY) - 1
        assert_as_recorded(reply, model_type, name)


def test_the_first_picture_lies_across_a_chunk_edge(model_type):
    prompt = RECORDED[model_type]["chats"]["one picture"]["prompt"]
    assert prompt[15] == prompt[16] == tiny.tokenizer().token_to_id("<|image_pad|>")


def test_later_turns_go_on_from_the_cached_picture(llm, model_type, chats):
    llm.chat(chats["one picture"], **FORCED)
    picture_end = llm.render(chats["one picture"]).index(tiny.tokenizer().token_to_id("<|vision_end|>"))
    for name, has_new_picture in (("a follow-up", False), ("a picture in a later turn", True)):
        reply = llm.chat(chats[name], **FORCED)
        assert reply.usage.cached_tokens > picture_end
        assert (reply.stats.encoder_time > 0) == has_new_picture
        assert_as_recorded(reply, model_type, name)


def test_prompts_with_equal_ids_keep_their_own_pictures(llm, model_type, chats):
    for name in ("one picture", "another picture", "two pictures in a row", "a follow-up"):
        assert_as_recorded(llm.chat(chats[name], **FORCED), model_type, name)


def test_beside_other_requests(llm, model_type, chats, monkeypatch):
    stack, passes = llm.engine.runner.stack, []
    llm.chat_many([chats["text"]] * 2, max_tokens=3)  # the checks of the masks, which run once
    llm.reset()
    run = stack.run
    monkeypatch.setattr(stack, "run", lambda call: passes.append(call.indices[:, : call.real].astype(int)) or run(call))

    names = ["text", "one picture", "a picture in a short last chunk", "two pictures"]
    for name, reply in zip(names, llm.chat_many([chats[name] for name in names], **FORCED), strict=True):
        assert_as_recorded(reply, model_type, name)

    # One request's time never goes back, and only a picture's rows have unequal positions.
    shared = [positions for positions in passes if (np.diff(positions[0]) < 0).any()]
    has_shared_picture = any((positions != positions[0]).any() for positions in shared)
    assert has_shared_picture == (model_type != "qwen3_5")  # a recurrent state serves one request at a time


def test_the_simulators_usual_size(load, model_type, tmp_path):
    llm = load(tiny.write_checkpoint(tmp_path / "tiny", model_type, sized=False))
    assert llm.render(tiny.usual_size_chat()) == RECORDED[model_type]["chats"]["the usual size"]["prompt"]
    assert_as_recorded(llm.chat(tiny.usual_size_chat(), **FORCED), model_type, "the usual size")


def test_the_size_is_a_setting(load, model_type, chats, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "tiny", model_type, sized=False)
    llm = load(folder, image_size=tiny.SIZES[model_type])
    assert_as_recorded(llm.chat(chats["one picture"], **FORCED), model_type, "one picture")
    with pytest.raises(AxllmError, match="multiples of"):
        load(folder, image_size=(100, 100)).chat(chats["one picture"])
