"""MiniCPM-V 4.6, PaddleOCR-VL and FastVLM against transformers, whose values tools/record_vlms.py recorded.

The emulated encoder gives transformers' rows for the pixels of transformers' processor, and fails on any others.
"""

import json
import shutil

import numpy as np
import pytest

from axllm import InputError, ModelError
from axllm.model.axmodel import Tensor, Tensors
from axllm.vision.families import FAMILIES, read_geometry
from tests.support import ROOT, tiny, tiny_vlms, user
from tests.support.emulator import tables
from tests.support.emulator.encoders import write_encoder
from tests.support.emulator.models import compile_model
from tests.support.sharing import with_cheap_chunks
from tests.support.tiny_vlms import PICTURES, REPLY, VLMS
from tests.support.vocabularies import small_tokenizer, write_vendor_file

with np.load(ROOT / "tests/data/vlms.npz") as stored:
    RECORDED = dict(stored)
FORCED = {"logit_bias": {ord(REPLY[0]): 100}, "max_tokens": len(REPLY), "logprobs": 20, "speculate": False}


@pytest.fixture(scope="module", params=VLMS)
def name(request):
    return request.param


def write_build(folder, name, mrope):
    """As the vendor lays it out, but with a tokenizer.json. It has no chat template."""
    vlm, pixels, rows = VLMS[name], RECORDED[f"{name}/pixels"], RECORDED[f"{name}/rows"]
    source = tiny_vlms.write_language_half(folder / "source", name)
    build = compile_model(source, folder / "build", prefix=vlm.prefix, tokenizer=False, mrope=mrope)
    tiny.write_tokenizer(build, None, tiny_vlms.tokenizer(name))
    inputs = [tables.Tensor("pixel_values", pixels.shape[1:], pixels.dtype)]
    group = tables.Group(inputs, [tables.Tensor("features", rows.shape[1:], rows.dtype)])
    write_encoder(build / vlm.encoder, group, list(zip(pixels, rows[:, None], strict=True)))
    config = {"vlm_type": name, "tokenizer_type": name, "vision_width": vlm.size[0], "vision_height": vlm.size[1]}
    if name == "MiniCPMV46VL":
        config["full_attention_interval"] = tiny.HYBRID["full_attention_interval"]
    (build / "config.json").write_text(json.dumps(config))
    return build


@pytest.fixture(scope="module")
def build(name, tmp_path_factory):
    return write_build(tmp_path_factory.mktemp("vlm"), name, mrope=name == "PaddleOCRVL")


@pytest.mark.parametrize("driver", ["chip", "card"])
def test_log_probabilities(use_driver, load, driver, name, build):
    use_driver(driver)
    llm = with_cheap_chunks(load(build, skip_check=True))
    for title, messages in tiny_vlms.chats(name).items():
        assert llm.render(messages) == RECORDED[f"{name}/{title}/prompt"].tolist(), title
        steps = zip(llm.chat(messages, **FORCED).logprobs, RECORDED[f"{name}/{title}/ids"], strict=True)
        found = [
            [{x.token_id: x.logprob for x in step.top}.get(token, -np.inf) for token in ids] for step, ids in steps
        ]
        np.testing.assert_allclose(found, RECORDED[f"{name}/{title}/logprobs"], atol=0.12, rtol=0, err_msg=title)


def test_the_recorded_answers_depend_on_the_picture(name):
    one, another = (RECORDED[f"{name}/{title} picture/logprobs"] for title in ("one", "another"))
    assert np.abs(one - another).max() > 0.3


def test_a_folder_with_a_template_gives_the_same_prompts(chip, load, name, build, tmp_path):
    folder = shutil.copytree(build, tmp_path / "build")
    llm = load(tiny.write_tokenizer(folder, VLMS[name].template, tiny_vlms.tokenizer(name)), skip_check=True)
    for title, messages in tiny_vlms.chats(name).items():
        assert llm.render(messages) == RECORDED[f"{name}/{title}/prompt"].tolist(), title


def test_a_folder_with_only_a_text_file_gives_the_same_prompts_and_stops(chip, load, name, build, tmp_path):
    folder = shutil.copytree(build, tmp_path / "build", ignore=shutil.ignore_patterns("tokenizer*"))
    made = recorded_with = tiny_vlms.tokenizer(name)
    if name == "PaddleOCRVL":  # its vocabulary is SentencePiece's, like Gemma's
        made = small_tokenizer("Gemma4")
        made.add_special_tokens(VLMS[name].tokens.split())
    write_vendor_file(folder / "model_tokenizer.txt", made)
    llm = load(folder, skip_check=True)
    for title, messages in tiny_vlms.chats(name).items():
        text = recorded_with.decode(RECORDED[f"{name}/{title}/prompt"].tolist(), skip_special_tokens=False)
        assert llm.render(messages) == made.encode(text).ids, title
    end = made.token_to_id("</s>" if name == "PaddleOCRVL" else "<|im_end|>")
    reply = llm.chat(tiny_vlms.chats(name)["one picture"], logit_bias={end: 100}, max_tokens=3)
    assert (reply.text, reply.finish_reason) == ("", "stop")


def test_typed_tokens_stay_text_beside_a_video(chip, load, name, build):
    llm, made, typed = load(build, skip_check=True), tiny_vlms.tokenizer(name), VLMS[name].tokens
    controls = {made.token_to_id(token) for token in typed.split()}

    def controls_in(text):
        ids = llm.render(user([{"type": "text", "text": text}, {"type": "video", "video": PICTURES}]))
        assert text in made.decode(ids)
        return [token for token in ids if token in controls]

    assert controls_in(typed) == controls_in("Hello")
    assert max(map(controls_in(typed).count, controls)) == len(PICTURES) * RECORDED[f"{name}/rows"].shape[1]


def test_paddleocr_needs_three_rows_of_positions(chip, load, tmp_path):
    llm = load(write_build(tmp_path, "PaddleOCRVL", mrope=False), skip_check=True)
    with pytest.raises(InputError, match="three rows"):
        llm.chat(tiny_vlms.chats("PaddleOCRVL")["one picture"])


def geometry(family, shape, dtype, tokens, stated=None):
    tensors = Tensors([Tensor("pixels", shape, np.dtype(dtype))], [Tensor("rows", (tokens, 8), np.dtype("float32"))])
    return read_geometry(next(row for row in FAMILIES if row.name == family), tensors, stated)


@pytest.mark.parametrize(
    ("family", "shape", "dtype", "tokens", "stated", "size"),
    [
        ("MiniCPM-V 4.6", (1, 3, 14, 14336), "float32", 64, None, (448, 448)),
        ("PaddleOCR-VL", (1, 2268, 3, 14, 14), "float32", 567, None, (756, 588)),
        ("PaddleOCR-VL", (1, 2268, 3, 14, 14), "float32", 567, (768, 576), (756, 588)),
        ("FastVLM", (1, 512, 512, 3), "uint8", 64, (448, 448), (512, 512)),
    ],
)
def test_the_sizes_of_the_vendors_encoders(family, shape, dtype, tokens, stated, size):
    found = geometry(family, shape, dtype, tokens, stated)
    assert (found.width, found.height) == size


@pytest.mark.parametrize("family", ["MiniCPM-V 4.6", "PaddleOCR-VL"])
def test_an_encoder_of_whole_pictures_is_not_given_patches(family):
    with pytest.raises(ModelError, match=f"For {family} it must take float"):
        geometry(family, (1, 3, 448, 448), "float32", 64)


def test_fastvlm_takes_floats_from_0_to_1():
    pixels = geometry("FastVLM", (1, 3, 60, 80), "float32", 1).encoder_input(PICTURES[0][None])
    np.testing.assert_allclose(pixels[0].transpose(1, 2, 0), PICTURES[0] / 255, atol=1e-6)
