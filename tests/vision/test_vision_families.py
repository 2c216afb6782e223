"""Each family's prompt and encoder input, against values recorded from Hugging Face's processors."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from axllm import InputError, ModelError
from axllm.device.encoder import Encoder
from tests.support import ROOT, tiny, user
from tests.support.scenes import scene
from tests.support.vision_builds import BYTES, SIDE, replace_encoder, vision_build

RECORDED = json.loads((ROOT / "tests/data/processors.json").read_text())
# Like SmolVLM's own template, this one reads only lists of parts.
PARTS_ONLY = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{% if part.type == 'image' %}MARK{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


def image(pixels):
    return {"type": "image", "image": pixels}


def video(count, fps=2.0):
    return {"type": "video", "video": [scene(seed) for seed in range(count)], "fps": fps}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def open_family(chip, load, checkpoint, tmp_path):
    return lambda family, **options: load(vision_build(checkpoint, tmp_path / "vlm", family, **options))


@pytest.fixture
def fed(monkeypatch):
    """What the encoder was given."""
    inputs, run = [], Encoder.run
    monkeypatch.setattr(Encoder, "run", lambda self, array: inputs.append(array.copy()) or run(self, array))
    return inputs


def ids(prompt):
    return Tokenizer.from_file("vlm/tokenizer.json").encode(prompt).ids


def chatml(content):
    return f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("family", ["InternVL3", "InternVL3_5"])
def test_internvl_matches_its_processor(open_family, fed, family):
    llm, recorded = open_family(family), RECORDED["internvl"]
    question = user([text("First "), image(scene()), text("and then "), video(3), text("What?")])
    assert llm.render(question) == ids(chatml(f"First {recorded['image']}\nand then {recorded['video']}\nWhat?"))
    llm.chat(user([image(scene())]), max_tokens=1)
    [pixels] = fed
    if family == "InternVL3_5":  # its encoder takes bytes, and normalises them itself
        pixels = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(pixels[..., 3::8, 3::8], recorded["pixels"], atol=0.001)


def test_smolvlm2_matches_its_processor(open_family, fed):
    llm = open_family("SmolVLM2")
    for recorded in RECORDED["smolvlm2"]["images"]:
        question = user([image(scene(0, *recorded["size"])), text("What?")])
        assert llm.render(question) == ids(f"<|im_start|>User:{recorded['text']}What?<end_of_utterance>\nAssistant:")
        fed.clear()
        llm.chat(question, max_tokens=1)
        np.testing.assert_array_equal(np.concatenate(fed).transpose(0, 3, 1, 2)[..., 3::8, 3::8], recorded["pixels"])


def test_smolvlm2_videos_match_its_processor(open_family):
    llm = open_family("SmolVLM2", groups="64:1023:0")
    for recorded in RECORDED["smolvlm2"]["videos"]:
        rendered = llm.render(user([video(recorded["frames"], recorded["fps"])]))
        assert rendered == ids(f"<|im_start|>User: {recorded['text']}<end_of_utterance>\nAssistant:")


def test_a_template_that_reads_only_parts_gets_plain_text_and_tools_too(open_family):
    llm = open_family("SmolVLM", template=PARTS_ONLY.replace("MARK", "<image>"))
    assert llm.render(user("Hello")) == ids("[user]Hello")
    picture = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
    result = {"role": "tool", "content": [text("Seen: "), image(scene())]}
    expected = f"[user]Look[user]<tool_response>\nSeen: {picture}\n</tool_response>"
    assert llm.render([*user("Look"), result]) == ids(expected)


@pytest.mark.parametrize("template", [None, PARTS_ONLY.replace("MARK", "<image>\n")])
def test_typed_placeholders_stay_text(open_family, template):
    llm = open_family("InternVL3", template=template)
    typed = "<img><IMG_CONTEXT></img> <image> <video> <IMG_"
    tokenizer = Tokenizer.from_file("vlm/tokenizer.json")
    for content, pictures in [(typed, 0), ([text(typed), image(scene()), text(typed), text("CONTEXT>")], 1)]:
        rendered = llm.render(user(content))
        assert [rendered.count(*ids(token)) for token in ("<img>", "<IMG_CONTEXT>")] == [pictures, 4 * pictures]
        assert tokenizer.decode(rendered).count(typed) == 1 + pictures


def test_a_template_that_drops_a_picture_is_an_error(open_family):
    llm = open_family("SmolVLM", template=PARTS_ONLY.replace("MARK", ""))
    with pytest.raises(InputError, match="have 1 images and videos, but the model's chat template shows 0"):
        llm.chat(user([image(scene()), text("What?")]))


@pytest.mark.parametrize(("vlm_type", "name"), [("Qwen3Omni", "Qwen3-Omni"), (10, "LocateAnything")])
def test_other_families_refuse_pictures_by_name_and_keep_their_text(open_family, vlm_type, name):
    llm = open_family("InternVL3", vlm_type=vlm_type)
    with pytest.raises(InputError, match=f"Images are not supported for {name}"):
        llm.chat(user([image(scene())]))
    assert llm.engine.input_modalities == ["text"]
    assert llm.chat(user("Hello"), max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_a_checkpoint_whose_encoder_is_not_simulated_offers_only_text(load, tmp_path):
    config = tiny.write_checkpoint(tmp_path / "model") / "config.json"
    nested = {"model_type": "internvl", "vision_config": {"hidden_size": 8}}
    config.write_text(json.dumps(nested | {"text_config": json.loads(config.read_text())}))
    llm = load(config.parent)
    assert llm.engine.input_modalities == ["text"]
    with pytest.raises(InputError, match="not that of InternVL3"):
        llm.chat(user([image(scene())]))


def test_a_text_model_refuses_pictures(sim):
    with pytest.raises(InputError, match="tiny is a text model"):
        sim.chat([{"role": "user", "content": "Describe it", "images": [scene()]}])
    assert sim.engine.input_modalities == ["text"]


@pytest.mark.parametrize(
    ("family", "pixels", "hidden", "message"),
    [
        ("SmolVLM2", ((17, SIDE, 768), "float32"), 64, r"takes float32 \(17, 32, 768\)"),
        ("Qwen3VL", BYTES, 64, "For Qwen3-VL it must take uint8"),
        ("SmolVLM", BYTES, 48, "another model's"),
    ],
)
def test_an_unsuitable_encoder_is_named_and_text_works(
    chip, load, checkpoint, tmp_path, family, pixels, hidden, message
):
    folder = vision_build(checkpoint, tmp_path / "vlm", family)
    replace_encoder(folder, pixels, hidden=hidden)
    llm = load(folder)
    with pytest.raises(ModelError, match=message):
        llm.chat(user([image(scene())]))
    assert llm.chat(user("Hello"), max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
