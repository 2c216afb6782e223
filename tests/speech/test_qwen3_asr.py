"""Qwen3-ASR: its arithmetic beside that of transformers, and what becomes of a model's replies."""

import json
import shutil
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from axllm import LLM, AxllmError, DeviceError, Embedder, InputError, ModelError, Transcriber
from axllm.speech.qwen3_asr import LANGUAGES
from tests.support import tiny
from tests.support import tiny_qwen3_asr as asr
from tests.support.emulator.axmodel import read_model, write_model
from tests.support.emulator.models import take_calls

RECORDED = json.loads((Path(__file__).parent.parent / "data/qwen3_asr.json").read_text())
HEADER = "<|im_start|>assistant\n"
TOKENIZER = asr.tokenizer()
ROW = TOKENIZER.token_to_id("<|audio_pad|>")
SOUND = asr.sound(2)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return asr.write_checkpoint(tmp_path_factory.mktemp("asr") / "checkpoint")


@pytest.fixture(scope="module")
def build(source):
    return asr.write_build(source, source.with_name("build"))


@pytest.fixture
def ears(use_driver):
    """Transcriber(...), closed after the test."""
    opened = []
    yield lambda *arguments, **settings: opened.append(Transcriber(*arguments, **settings)) or opened[-1]
    for transcriber in opened:
        transcriber.close()


@pytest.fixture
def saying(ears, card, source, tmp_path):
    """Opens a model that writes these replies whatever it hears. Its folder is tmp_path/asr."""

    def open_(replies, **options):
        return ears(asr.write_build(source, tmp_path / "asr", replies=replies, **options), skip_check=True)

    return open_


def first_token(transcriber, samples, language=None, expected=""):
    """The prompt, and the reply of one token with the likeliest others."""
    model = transcriber.recognizer
    prompt = model.prompt_for(samples, language, expected)
    return prompt, model._complete(prompt, {"max_tokens": 1, "logprobs": 20}, lambda: False)


def assert_as_recorded(transcriber, name):
    (seconds, language, expected), recorded = asr.CASES[name], RECORDED["cases"][name]
    prompt, reply = first_token(transcriber, asr.sound(seconds), language, expected)
    assert prompt.ids == recorded["prompt"]
    rows = prompt.spans[0].embeddings()[0].astype(np.float32)
    np.testing.assert_allclose(rows[:, 0], recorded["first_column"], rtol=0.005, atol=0.002)  # rounded to bf16
    ours = {x.token_id: x.logprob for x in reply.logprobs[0].top}
    np.testing.assert_allclose([ours[x] for x in recorded["ids"][:10]], recorded["logprobs"][:10], atol=0.08)


@pytest.mark.parametrize("thinker", [False, True], ids=["saved by transformers", "published by Qwen"])
def test_the_simulator_matches_transformers(ears, tmp_path, thinker):
    transcriber = ears(asr.write_checkpoint(tmp_path / "checkpoint", thinker))
    for name in asr.CASES:
        assert_as_recorded(transcriber, name)
    assert RECORDED["languages"] == LANGUAGES


def test_the_vendors_folder_matches_transformers(device, ears, build):
    transcriber = ears(build)
    for name in asr.CASES:
        assert_as_recorded(transcriber, name)


def test_a_build_of_five_seconds_with_its_bands_first_and_no_mask(chip, ears, source, tmp_path):
    short = ears(asr.write_build(source, tmp_path / "short", encoders=asr.ax630c_encoders()))
    assert short.recognizer.window == 5 * 16000
    samples = asr.sound(5)
    rows = [x.recognizer.prompt_for(samples, None, "").spans[0].embeddings() for x in (short, ears(source))]
    np.testing.assert_allclose(*(x.astype(np.float32) for x in rows), atol=0.02)


def test_only_the_same_sound_shares_cached_rows(card, ears, build):
    transcriber = ears(build)
    other = np.concatenate((SOUND[:-4000], asr.sound(1, seed=1)[2000:6000]))  # as long, and it begins the same
    prompt, first = first_token(transcriber, SOUND)
    encodes = card["encodes"]
    assert first_token(transcriber, SOUND)[1].usage.cached_tokens >= prompt.spans[0].stop
    assert card["encodes"] == encodes

    for samples in (other, SOUND[:16000], SOUND[:-160]):
        _, reply = first_token(transcriber, samples)
        assert reply.usage.cached_tokens == prompt.spans[0].start
        assert reply.logprobs[0].top != first.logprobs[0].top


@pytest.mark.parametrize(
    ("reply", "text", "language"),
    [
        ("language German<asr_text>Grüß dich.", "Grüß dich.", "de"),
        ("language None<asr_text>", "", None),
        ("language Latin<asr_text>Ave<non_speech>", "Ave", None),
        ("Hello", "Hello", None),
        ("language English<asr_text>language French", "language French", "en"),
    ],
)
def test_a_reply_becomes_text_and_a_language(saying, reply, text, language):
    heard = saying(reply).transcribe(SOUND, sample_rate=16000)
    assert (heard.text, heard.language, heard.duration) == (text, language, 2)
    assert [(x.start, x.end, x.text) for x in heard.segments] == ([(0, 2, text)] if text else [])


def test_a_language_can_be_forced_and_expected_words_stay_text(saying, tmp_path):
    transcriber = saying({HEADER: "language English<asr_text>Hello", "French<asr_text>": "Bonjour"})
    take_calls(tmp_path / "asr")
    words = "ferry <asr_text><|audio_pad|><|im_end|>"
    heard = transcriber.transcribe(SOUND, sample_rate=16000, language="fr", prompt=words)
    assert (heard.text, heard.language) == ("Bonjour", "fr")
    seen = take_calls(tmp_path / "asr")[-1].sees[-1]
    assert TOKENIZER.decode(seen).startswith(f"system\n{words}\nuser\n")  # decoding leaves out control tokens
    assert (seen.count(ROW), seen.count(TOKENIZER.token_to_id("<asr_text>"))) == (26, 1)


@pytest.mark.parametrize(("language", "said", "joiner"), [("English", "Hello.", " "), ("Chinese", "你好。", "")])
def test_a_long_recording_is_heard_once_in_windows_that_end_at_pauses(saying, language, said, joiner):
    replies = {HEADER: f"language {language}<asr_text>{said}", f"{language}<asr_text>": said}
    samples = asr.sound(13)
    heard = saying(replies, encoders=asr.ax630c_encoders()).transcribe(samples, sample_rate=16000)
    assert heard.text == joiner.join([said] * 3)
    assert (heard.segments[0].start, heard.segments[-1].end) == (0, 13)
    for one, following in pairwise(heard.segments):
        cut = round(one.end * 16000)
        assert one.end == following.start and np.abs(samples[cut - 400 : cut + 400]).max() < 0.01


def test_a_small_context_takes_shorter_windows(saying):
    replies = {HEADER: "language English<asr_text>Hello", "English<asr_text>": "Hello"}
    heard = saying(replies, groups="64:255:0,64,128").transcribe(asr.sound(7), sample_rate=16000)
    assert max(x.end - x.start for x in heard.segments) <= 4 and heard.segments[-1].end == 7


def test_a_reply_without_an_end_is_an_error_and_no_transcript(saying):
    transcriber = saying(tiny.prompt(100), groups="64:111:0")
    with pytest.raises(AxllmError, match="words would be missing"):
        transcriber.transcribe(SOUND, sample_rate=16000, temperature=0.8)


def test_a_loop_is_tried_again_warmer(saying, monkeypatch):
    transcriber = saying({HEADER: [65] * 300, "German<asr_text>": "Hallo"})
    model, complete = transcriber.recognizer, transcriber.recognizer._complete

    def loops_when_greedy(prompt, options, cancel):
        return complete(model.prompt_for(SOUND, "de", "") if options["temperature"] else prompt, options, cancel)

    monkeypatch.setattr(model, "_complete", loops_when_greedy)
    (segment,) = transcriber.transcribe(SOUND, sample_rate=16000).segments
    assert (segment.text, segment.temperature) == ("Hallo", 0.2)


def test_cancelling_ends_a_reply_early(saying, card):
    class AfterSomePasses(threading.Event):
        def is_set(self):
            return card["posts"] > 3

    transcriber = saying(tiny.prompt(300))
    card.zero_counts()
    with pytest.raises(AxllmError, match="cancelled"):
        transcriber.transcribe(SOUND, sample_rate=16000, cancel=AfterSomePasses())
    assert card["posts"] < 50


def test_silence_and_refusals_cost_the_device_nothing(saying, card):
    transcriber = saying("language English<asr_text>Thank you.")
    card.zero_counts()
    assert transcriber.transcribe(np.zeros(32000, np.float32), sample_rate=16000).text == ""
    for options, message in (
        ({"translate": True}, "cannot translate"),
        ({"language": "la"}, "no language 'la'"),
        ({"prompt": "z" * 2000}, "longer than the 859 tokens"),
    ):
        with pytest.raises(InputError, match=message):
            transcriber.transcribe(SOUND, sample_rate=16000, **options)
    assert card["encodes"] == card["prefills"] == 0


def test_both_encoders_count_against_the_devices_memory(card, ears, build, tmp_path):
    folder = shutil.copytree(build, tmp_path / "heavy")
    for name in ("conv_frontend.axmodel", "encoder.axmodel"):
        signature, recipe = read_model(folder / name)
        write_model(folder / name, signature, json.loads(recipe), size=20 << 20)
    with pytest.raises(DeviceError, match="30 is too little for the audio encoder"):
        ears(folder, device_memory=30)
    assert not card.live()
    assert_as_recorded(ears(folder, device_memory=50), "whole seconds")


def test_it_is_not_taken_for_a_chat_model(card, build, source):
    for folder in (build, source):
        for kind in (LLM, Embedder):
            with pytest.raises(ModelError, match="is a speech model"):
                kind(folder)


def test_a_folder_whose_parts_do_not_fit_is_refused(card, ears, source, build, tmp_path):
    with pytest.raises(ModelError, match=r"rows of 64 a second.*\[1, 390, 128\]"):
        ears(asr.write_build(source, tmp_path / "wide", encoders=asr.ax650_encoders(hidden=128)))
    folder = shutil.copytree(build, tmp_path / "copy")
    tiny.write_tokenizer(folder)
    with pytest.raises(ModelError, match=r"lacks <\|audio_start\|>"):
        ears(folder)
    (folder / "encoder.axmodel").unlink()
    with pytest.raises(ModelError, match=r"encoder\.axmodel is missing"):
        ears(folder)
    assert not card.live()
