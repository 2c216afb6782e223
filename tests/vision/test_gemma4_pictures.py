"""Gemma 4's pictures against transformers. The emulated encoder knows only the pixels that were recorded."""

import json
import shutil

import numpy as np
import pytest

from axllm import InputError
from axllm.chat import gemma4
from tests.support import ROOT, tiny_gemma4
from tests.support import picture_models as small
from tests.support.emulator.encoders import FLOAT32, write_encoder
from tests.support.emulator.models import compile_model
from tests.support.emulator.tables import Group, Tensor

RECORDED = json.loads((ROOT / "tests/data/picture_models.json").read_text())["gemma4"]
CHATS = small.gemma_chats()


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    source = tiny_gemma4.write_checkpoint(tmp_path_factory.mktemp("gemma") / "tiny")
    small.write_gemma_tokenizer(source)
    folder = compile_model(source, source.with_name("build"), prefix="gemma4_text")
    inputs = [small.gemma_patches(frame) for frame in small.GEMMA_FRAMES]
    rows = Tensor("image_embeds", (small.GEMMA_ROWS, tiny_gemma4.CONFIG["hidden_size"]), FLOAT32)
    recorded = [(pixels, [features]) for pixels, features in zip(inputs, RECORDED["features"], strict=True)]
    group = Group([Tensor("pixel_values", inputs[0].shape, FLOAT32)], [rows])
    write_encoder(folder / "gemma4_vision_h96_w144_t6.axmodel", group, recorded)
    return folder


@pytest.mark.parametrize("driver", ["chip", "card"])
def test_ids_and_logits_are_those_of_transformers(driver, use_driver, load, build):
    use_driver(driver)
    llm = load(build)
    assert llm.engine.layout.prefill_limit < 150
    for name, messages in CHATS.items():
        recorded = RECORDED["chats"][name]
        assert llm.render(messages) == recorded["prompt"], name
        (step,) = llm.chat(messages, max_tokens=1, logprobs=20, ignore_eos=True).logprobs
        found = {other.token_id: other.logprob for other in step.top}
        best = [found.get(token, -np.inf) for token in recorded["ids"][:8]]
        np.testing.assert_allclose(best, recorded["logprobs"][:8], atol=0.1, rtol=0, err_msg=name)
    assert "_openings" not in vars(llm.engine.runner.embeddings)  # which would read the whole embedding file


def test_a_size_whose_pictures_need_attention_in_both_directions_refuses_them(use_driver, load, build, tmp_path):
    use_driver("chip")
    config = shutil.copytree(build, tmp_path / "build") / "config.json"
    config.write_text(json.dumps(tiny_gemma4.CONFIG | {"use_bidirectional_attention": "vision"}))
    with pytest.raises(InputError, match="must see the later ones"):
        load(config.parent).chat(CHATS["two pictures"])


def test_the_built_in_template_trims_the_text_around_a_picture_as_the_models_own_does():
    turn = {"role": "user", "content": "Is <|image|> like\n<|video|> ?"}
    assert "user\nIs<|image|>like<|video|>?<turn|>" in gemma4.render([turn], None, add_generation_prompt=True)
