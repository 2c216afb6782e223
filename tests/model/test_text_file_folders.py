"""Whole folders as the vendor publishes Qwen3.5 and Gemma 4: its config, the models, and only a text file."""

import json

import numpy as np
import pytest

from tests.support import assert_close, tiny, tiny_gemma4
from tests.support.chats import CHATS
from tests.support.emulator.gemma4 import write_vendor_config
from tests.support.emulator.models import compile_model
from tests.support.sharing import CHECKABLE
from tests.support.texts import RECORDED
from tests.support.vocabularies import small_tokenizer, write_vendor_file

GROUPS = "64:511:0,128,256,384"


def vendor_folder(folder, tokenizer_type):
    """The checkpoint, the build, and the tokenizer that its text file came from."""
    build, is_gemma = folder / "build", tokenizer_type.startswith("Gemma")
    if is_gemma:
        checkpoint = tiny_gemma4.write_checkpoint(folder / "checkpoint", final_logit_softcapping=30.0)
        compile_model(checkpoint, build, GROUPS, prefix="gemma4_text", tokenizer=False)
        write_vendor_config(build, tiny_gemma4.CONFIG)
        config = json.loads((build / "config.json").read_text())
    else:
        checkpoint = tiny.write_hybrid(folder / "checkpoint")
        compile_model(checkpoint, build, GROUPS, prefix="qwen3_5_text", tokenizer=False)
        config = {"axmodel_num": 6, "full_attention_interval": 3}
    config |= {"tokenizer_type": tokenizer_type, "url_tokenizer_model": "model_tokenizer.txt"}
    (build / "config.json").write_text(json.dumps(config))
    made = small_tokenizer("Gemma4" if is_gemma else "Qwen3_5", tiny.VOCAB)
    write_vendor_file(build / "model_tokenizer.txt", made)
    return checkpoint, build, made


@pytest.mark.parametrize(
    ("tokenizer_type", "family"), [("Qwen3_5VL", "Qwen3_5"), ("MiniCPMV46VL", "Qwen3_5"), ("Gemma4VL", "Gemma4")]
)
def test_they_chat_with_the_real_templates_prompts(device, load, tokenizer_type, family, tmp_path):
    checkpoint, build, true = vendor_folder(tmp_path, tokenizer_type)
    llm, simulator = load(build), load(checkpoint, groups="512:512:0")
    for name in ("plain", "earlier thoughts", "results, thinking", "the next question"):
        messages, tools, thinking = CHATS[name]
        ids = true.encode(RECORDED[family][name]).ids
        assert llm.render(messages, tools=tools, enable_thinking=thinking) == ids
        reply = llm.chat(messages, tools=tools, enable_thinking=thinking, max_tokens=3, **CHECKABLE)
        assert len(reply.logprobs) == 3
        for place, item in enumerate(reply.logprobs):
            logits = simulator.logits(ids + reply.token_ids[:place])[: true.get_vocab_size()]
            assert_close(item.logprob, logits[item.token_id] - np.logaddexp.reduce(logits))
