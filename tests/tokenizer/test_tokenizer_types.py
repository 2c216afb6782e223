"""More of the vendor's `tokenizer_type` values, each from its text file alone."""

import base64
import io
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

from axllm import InputError, ModelError
from axllm.base.messages import parse_messages, parse_tools
from axllm.chat.template import ChatTemplate
from tests.support import slow, tiny, user
from tests.support.chats import CHATS
from tests.support.texts import corpus, load_file

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
CHAT = parse_messages([{"role": "system", "content": "S"}, *user("a")])
CHATML = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", ["FastVLM", "InternVL2_5"])
def test_types_with_qwens_rules(name, tmp_path):
    true = tiny.tokenizer()
    tokenizer, template, stop_ids = load_file(tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", 3), name)
    assert all(tokenizer.encode(line, add_special_tokens=True) == true.encode(line).ids for line in corpus()[::10])
    assert stop_ids == {true.token_to_id("<|im_end|>"), true.token_to_id("<|endoftext|>")}
    assert template.render(CHAT) == CHATML


@slow
@pytest.mark.parametrize("kind", [1, 3])
def test_smollm3s_real_vocabulary_is_recognised_and_gives_its_tokenizer(kind, tmp_path):
    true = tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM3, "tokenizer.json"))
    tokenizer, _, stop_ids = load_file(tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", kind, true), "")
    for line in [*corpus(), "Tiếng Việt nhiều việc, ektedir"]:  # words that no merges lead to
        assert tokenizer.encode(line, add_special_tokens=True) == true.encode(line).ids
    assert stop_ids == {128012}
    assert [tokenizer.token_bytes(x) for x in tokenizer.encode("<code><|im_end|>")] == [b"<code>", b""]


@pytest.mark.parametrize("system", [None, "Be brief. /no_think", "/think", "Only this. /system_override"])
def test_smollm3s_template_writes_what_the_models_own_does(system, tmp_path):
    tokenizer, ours, _ = load_file(tiny.write_vendor_tokenizer(tmp_path / "tokenizer.txt", 3), "SmolLM3")
    source = Path(hf_hub_download(SMOLLM3, "chat_template.jinja")).read_text(encoding="utf-8")
    true = ChatTemplate(tokenizer, {"default": source}, {}, None)
    assert ours.follows_clock
    for messages, tools, thinking in CHATS.values():
        if system:
            messages = [{"role": "system", "content": system}, *(x for x in messages if x["role"] != "system")]
        chat = parse_messages(messages), parse_tools(tools or []), thinking
        if tools and "override" in str(system):  # the model's own drops the tools
            with pytest.raises(InputError, match="not shown any tools"):
                ours.render(*chat)
        else:
            assert ours.render(*chat) == true.render(*chat)


def exported(path, added, prefix, **options):
    """A SentencePiece model, and its file of kind 0. That calls an added token, and a user's symbol, a normal piece."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for line in corpus()[:300] if line.isascii()),
        model_writer=model,
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    true = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    rows = []
    for number in range(440):
        kind = 2 if true.is_unknown(number) else 3 if true.is_control(number) else 6 if true.is_byte(number) else 1
        rows.append((true.id_to_piece(number).replace("▁", " "), true.get_score(number), kind))
    rows += [(token, 0, 1) for token in added]
    ids = [0, 1, 2, *map(true.piece_to_id, options.get("user_defined_symbols", ())), *range(440, len(rows))]
    lines = ["430 0", f"{len(ids)} 1 {len(prefix)}", " ".join(map(str, [*ids, 2, *prefix])), str(len(rows))]
    lines += [f"{base64.b64encode(text.encode()).decode()} {score} {kind}" for text, score, kind in rows]
    path.write_text("\n".join(lines) + "\n")
    return true


def test_paddleocr_puts_nothing_before_a_text_and_shows_its_digits_and_cells(tmp_path):
    path, added = tmp_path / "tokenizer.txt", ["<|begin_of_sentence|>", "<|LOC_7|>", "<fcel>", "<|IMAGE_START|>"]
    true = exported(path, added, [], add_dummy_prefix=False, user_defined_symbols=list("0123456789"))
    tokenizer, template, stop_ids = load_file(path, "PaddleOCRVL")
    assert all(tokenizer.encode(line, add_special_tokens=True) == true.encode(line) for line in corpus()[::10])
    assert stop_ids == {2}
    assert tokenizer.encode(template.render(CHAT)) == [440, *true.encode("S\nUser: a\nAssistant:\n")]
    reply = tokenizer.encode("<fcel>42<|LOC_7|><|IMAGE_START|></s>")
    assert b"".join(map(tokenizer.token_bytes, reply)) == b"<fcel>42<|LOC_7|>"


def test_minicpm_v_4_starts_with_its_bos_and_a_space(tmp_path):
    path = tmp_path / "tokenizer.txt"
    true = exported(path, ["<|im_end|>", "<|im_start|>", "<image>"], [1])
    tokenizer, template, stop_ids = load_file(path, "MiniCPMV4")
    for line in corpus()[::10]:
        assert tokenizer.encode(line, add_special_tokens=True) == true.encode(line, add_bos=True)
    assert stop_ids == {2, 440}
    assert template.render(CHAT) == "<s>" + CHATML
    assert 442 not in tokenizer.encode_plain("<image>")
    with pytest.raises(ModelError, match="--tokenizer"):  # as InternVL 2.5's larger sizes, which use SentencePiece
        load_file(path, "InternVL2_5")
