"""A picture is read once, and never mistaken for another. Calls are counted on the emulated driver."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from axllm import ContextOverflowError, DeviceError, InputError
from axllm.base.pictures import Picture
from axllm.cli.commands import cli
from axllm.server.models import Served
from tests.support import tiny, user
from tests.support.scenes import scene
from tests.support.vision_builds import PATCHES, TOKENS, replace_encoder, vision_build

ONE_TOKEN = {"max_tokens": 1, "logprobs": 5, "temperature": 0}
ANSWER = {"role": "assistant", "content": "the old ferry"}


def about(*seeds, words="What is it?"):
    return [{"role": "user", "content": words, "images": [scene(seed) for seed in seeds]}]


def best(reply):
    return {choice.token_id: choice.logprob for choice in reply.logprobs[0].top}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With mRoPE. The families that have one position per token can use it too."""
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    return tiny.write_checkpoint(
        tmp_path_factory.mktemp("checkpoint") / "tiny", model_type="qwen2_5_vl_text", rope_scaling=rope
    )


@pytest.fixture
def qwen(checkpoint, tmp_path):
    return vision_build(checkpoint, tmp_path / "vlm", "Qwen3VL")


@pytest.mark.parametrize("family", ["SmolVLM2", "Qwen3VL", "InternVL3"])
def test_a_follow_up_costs_no_encoder_call_and_one_prefill_pass(
    driver, load, checkpoint, tmp_path, family, monkeypatch
):
    llm = load(vision_build(checkpoint, tmp_path / "vlm", family))
    assert llm.engine.input_modalities == ["text", "image", "video"]
    first = llm.chat(about(1), **ONE_TOKEN)
    encodes = driver["encodes"]
    assert encodes == (5 if family == "SmolVLM2" else 1)
    monkeypatch.delattr(Picture, "pixels")  # nor is it decoded again
    with llm.engine.tracing() as calls:
        second = llm.chat([*about(1), ANSWER, *user("And its colour?")], **ONE_TOKEN)
    assert driver["encodes"] == encodes
    new_tokens = second.usage.prompt_tokens - first.usage.prompt_tokens
    assert [rows for layer, rows, *_ in calls if layer == 0] == [new_tokens]


def test_another_picture_never_matches(chip, load, qwen):
    llm, nearly = load(qwen), scene(1)
    nearly[0, 0, 0] ^= 1
    tokens = llm.render(about(1))
    before_picture = tokens.index(llm.engine.tokenizer.controls["<|image_pad|>"])
    first = llm.chat(about(1), **ONE_TOKEN)
    for other in (nearly, scene(1).reshape(80, 60, 3), scene(2)):
        reply = llm.chat([about()[0] | {"images": [other]}], **ONE_TOKEN)
        assert reply.usage.cached_tokens <= before_picture
    assert chip["encodes"] == 4
    assert best(reply) != best(first)
    assert best(reply) == pytest.approx(best(load(qwen).chat(about(2), **ONE_TOKEN)), abs=0.05)


def test_the_same_frames_at_another_rate_have_other_positions_and_do_not_match(chip, load, checkpoint, tmp_path):
    llm = load(vision_build(checkpoint, tmp_path / "vlm", "Qwen3VL", vlm_type="Qwen2_5VL"))
    chats = [user([{"type": "video", "video": [scene(n) for n in range(4)], "fps": fps}]) for fps in (1, 2)]
    first_row = llm.render(chats[0]).index(llm.engine.tokenizer.controls["<|video_pad|>"])
    assert [llm.chat(chat, **ONE_TOKEN).usage.cached_tokens for chat in chats] == [0, first_row + TOKENS]
    assert chip["encodes"] == 2


def test_outputs_are_kept_for_the_latest_pictures(chip, load, qwen, monkeypatch):
    monkeypatch.setattr("axllm.vision.reader._CACHE_BYTES", 2 * TOKENS * tiny.BASE["hidden_size"] * 2)
    llm, counts = load(qwen), []
    for number, seed in enumerate([1, 2, 1, 3, 1, 2]):
        llm.chat([{"role": "system", "content": f"{number}"}, *about(seed, seed)], **ONE_TOKEN)
        counts.append(chip["encodes"])
    assert counts == [1, 2, 2, 3, 3, 4]


def test_example_pictures_are_stored_for_their_encoder_only(chip, load, qwen):
    examples = [*about(1, words="Who is this?"), ANSWER]
    with load(qwen) as llm:
        llm.precompute(messages=examples)
        expected = best(llm.chat([*examples, *about(2)], **ONE_TOKEN))
        stored = len(llm.render(examples[:1]))

    def from_a_fresh_load(messages):
        encodes = chip["encodes"]
        with load(qwen) as llm:
            reply = llm.chat(messages, **ONE_TOKEN)
        return reply, chip["encodes"] - encodes

    reply, encodes = from_a_fresh_load([*examples, *about(2)])
    assert (reply.usage.cached_tokens > stored, encodes) == (True, 1)
    assert best(reply) == pytest.approx(expected, abs=0.05)
    reply, encodes = from_a_fresh_load([*about(3, words="Who is this?"), ANSWER, *about(2)])
    assert (reply.usage.cached_tokens < 8, encodes) == (True, 2)
    replace_encoder(qwen, PATCHES, size=1 << 16)
    reply, encodes = from_a_fresh_load([*examples, *about(2)])
    assert (reply.usage.cached_tokens < 8, encodes) == (True, 2)


def test_cache_check_tells_pictures_apart(chip, qwen):
    def run(command, colour):
        Image.new("RGB", (32, 32), colour).save("door.png")
        return CliRunner().invoke(cli, ["cache", command, str(qwen), "--image", "door.png"], standalone_mode=False)

    run("build", "red")
    assert [run("check", colour).return_value for colour in ("red", "blue")] == [0, 1]


def test_a_recurrent_model_goes_on_from_the_last_picture(chip, load, tmp_path):
    build = vision_build(tiny.write_hybrid(tmp_path / "hybrid"), tmp_path / "vlm", "Qwen3VL")
    with load(build) as llm:
        picture_end = llm.render(about(1, 2)).index(llm.engine.tokenizer.controls["<|vision_end|>"]) + 2 + TOKENS
        expected = best(llm.chat(about(1, 2, words="Who?"), **ONE_TOKEN))
        assert llm.chat(about(1, 2), **ONE_TOKEN).usage.cached_tokens == picture_end
        llm.precompute(messages=about(1, 2, words=""))
    reply = load(build).chat(about(1, 2, words="Who?"), **ONE_TOKEN)
    assert (reply.usage.cached_tokens, chip["encodes"]) == (picture_end, 2)
    assert best(reply) == pytest.approx(expected, abs=0.05)


def test_too_many_pictures_are_refused_with_the_counts(chip, load, qwen):
    llm = load(qwen)
    late = [{"role": "system", "content": "7" * 240}, *about(1, 2, 3)]
    for trim in (False, True):
        with pytest.raises(ContextOverflowError, match=r"3 pictures take 12 tokens .* token 26\d, .* first 256"):
            llm.chat(late, trim=trim)
    with pytest.raises(ContextOverflowError, match=r"1 picture takes 4 tokens .* prompt 6\d\d, .* holds 51\d"):
        llm.chat(about(1, words="7" * 600))
    assert chip["encodes"] == 0
    assert llm.chat(about(1, words="7" * 300), **ONE_TOKEN).usage.prompt_tokens > 256  # text may go on past them


def test_trimming_drops_whole_pictures_until_the_rest_fit_in_prefill(chip, load, qwen):
    llm = load(qwen)
    chat = [message for seed in range(8) for message in (*about(seed, 10 + seed), ANSWER)][:-1]
    with pytest.raises(ContextOverflowError, match="prefill groups"):
        llm.chat(chat)
    reply = llm.chat(chat, trim=True, **ONE_TOKEN)
    kept = chat[reply.dropped_messages :]
    assert 1 < len(kept) < len(chat)
    assert llm.render(chat, trim=True, **ONE_TOKEN) == llm.render(kept)
    assert chip["encodes"] == sum(len(message.get("images", ())) for message in kept)


def test_a_build_with_one_row_of_positions_refuses_pictures(chip, load, checkpoint, tmp_path):
    folder = vision_build(checkpoint, tmp_path / "vlm", "Qwen3VL", mrope=False)
    llm = load(folder)
    with pytest.raises(InputError, match="one position for each token"):
        llm.chat(about(1), **ONE_TOKEN)
    assert llm.chat(user("Hello"), **ONE_TOKEN).usage.completion_tokens == 1
    assert llm.engine.input_modalities == Served(str(folder), {}).input_modalities == ["text"]


def test_an_encoder_that_overflows_fails_only_its_own_request(chip, load, qwen):
    white, overflow = np.full((8, 8, 3), 255, np.uint8), np.full((1, TOKENS, tiny.BASE["hidden_size"]), np.inf)
    replace_encoder(qwen, PATCHES, recorded=[(np.full(PATCHES[0], 255, np.uint8), [overflow])])
    llm = load(qwen)
    expected = best(llm.chat(user("Hello"), **ONE_TOKEN))
    with pytest.raises(DeviceError, match="encoder gave values that are not numbers"):
        llm.chat(user([{"type": "image", "image": white}]))
    assert best(llm.chat(user("Hello"), **ONE_TOKEN)) == pytest.approx(expected, abs=0.05)
