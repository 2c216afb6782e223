"""Folders with the file names of published repositories, and vocabularies against their own libraries."""

import base64
import io
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import tiktoken
from safetensors.numpy import load_file as load_weights
from safetensors.numpy import save_file

from axllm import ModelError
from axllm.model.families import BYTE_CHARS
from axllm.model.folder import describe
from tests.support import assert_close, tiny, user
from tests.support.emulator.models import EMBEDDINGS, compile_model
from tests.support.folders import IDS, VENDOR, current_repository, write_json
from tests.support.texts import corpus, load_file

CHAT = [{"role": "system", "content": "S"}, *user("a"), {"role": "assistant", "content": "b"}, *user("c")]
GEMMA = {"add_dummy_prefix": False, "user_defined_symbols": ["<start_of_turn>", "<end_of_turn>", "▁▁", "\n"]}


def train(**options):
    model = io.BytesIO()
    defaults = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for line in corpus()[:300] if line.isascii()),
        model_writer=model,
        vocab_size=440,
        byte_fallback=True,
        bos_piece="<bos>",
        eos_piece="<eos>",
        minloglevel=2,
        **defaults | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_kind_0(path, true):
    """As the vendor's exporter does for Gemma 3: the image token twice, and a count that is one too high."""
    size = true.get_piece_size()
    added = [1, 2, *map(true.piece_to_id, GEMMA["user_defined_symbols"]), size, size]
    rows = []
    for number in range(size):
        kind = 2 if true.is_unknown(number) else 3 if true.is_control(number) else 6 if true.is_byte(number) else 1
        rows.append((true.id_to_piece(number).replace("▁", " "), true.get_score(number), kind))
    rows += [("<image_soft_token>", 0, 1)] * 2
    lines = ["430 0", f"{len(added)} 1 1", " ".join(map(str, [*added, 2, 1])), str(len(rows) + 1)]
    lines += [f"{base64.b64encode(text.encode()).decode()} {score} {kind}" for text, score, kind in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def prompt_text(llm, chat):
    tokenizer = llm.engine.tokenizer
    return "".join(tokenizer.spell(x).decode() or tokenizer.silent_name(x) for x in llm.render(chat))


def test_kind_0_equals_sentencepiece(tmp_path):
    true = train(**GEMMA)
    tokenizer, _, stop_ids = load_file(write_kind_0(tmp_path / "tokenizer.txt", true), "Gemma3")
    for line in corpus():
        ids = tokenizer.encode(line, add_special_tokens=True)
        assert ids == true.encode(line, add_bos=True)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == line
    end_of_turn = true.piece_to_id("<end_of_turn>")
    assert stop_ids == {2, end_of_turn}
    assert end_of_turn not in tokenizer.encode_plain("<end_of_turn>")


@pytest.mark.parametrize("options", [{}, GEMMA, {"model_type": "unigram"}, {"remove_extra_whitespaces": True}])
def test_a_bare_tokenizer_model_equals_sentencepiece(options, tmp_path):
    true = train(**options)
    (tmp_path / "tokenizer.model").write_bytes(true.serialized_model_proto())
    tokenizer, _, stop_ids = load_file(tmp_path, "")
    for line in corpus():
        ours, expected = tokenizer.encode(line, add_special_tokens=True), true.encode(line, add_bos=True)
        # A unigram model scores all orders of the same pieces alike.
        assert sorted(ours) == sorted(expected) if options.get("model_type") else ours == expected
    assert stop_ids == {2}


def test_damaged_sentencepiece_files_give_only_clear_errors(tmp_path):
    true, choose = train(**GEMMA), random.Random(0)
    (tmp_path / "tokenizer.model").write_bytes(true.serialized_model_proto())
    for path in (tmp_path / "tokenizer.model", write_kind_0(tmp_path / "tokenizer.txt", true)):
        good = path.read_bytes()
        for _ in range(40):
            path.write_bytes(good[: choose.randrange(len(good) - 100)])
            with pytest.raises(ModelError, match=path.name):
                load_file(tmp_path if path.suffix == ".model" else path, "Gemma3")


def test_gemma_with_only_a_kind_0_file(card, load, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", "gemma3_text", num_hidden_layers=18, sliding_window_pattern=6)
    folder = compile_model(source, tmp_path / "gemma-3-270m-it", prefix="gemma3_text", tokenizer=False)
    write_kind_0(folder / "tokenizer.txt", train(**GEMMA))
    write_json(folder / "config.json", {"tokenizer_type": "Gemma3", "url_tokenizer_model": "tokenizer.txt"})
    llm = load(folder, skip_check=True)
    assert llm.engine.model.windows == [512, 512, 512, 512, 512, 0] * 3
    assert prompt_text(llm, CHAT) == (
        "<bos><start_of_turn>user\nS\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )
    assert llm.chat(CHAT, max_tokens=2).token_ids
    assert "<start_of_turn>user\nS<end_of_turn>" in prompt_text(llm, [*CHAT, CHAT[0]])


def test_hunyuan_with_only_a_text_file(card, load, checkpoint, tmp_path):
    folder = compile_model(checkpoint, tmp_path / "HY-MT", prefix="hunyuan_v1_dense", tokenizer=False)
    names = ["begin▁of▁sentence", "User", "Assistant", "place▁holder▁no▁2", "place▁holder▁no▁3"]
    begin, asker, answerer, end, end_of_system = tokens = [f"<｜hy_{name}｜>" for name in names]
    (made := tiny.tokenizer()).add_special_tokens(tokens)
    tiny.write_vendor_tokenizer(folder / "hymt1-5_tokenizer.txt", 1, made, stop=end)
    write_json(folder / "config.json", {"tokenizer_type": "HunYuan"})
    llm = load(folder)
    assert prompt_text(llm, CHAT) == f"{begin}S{end_of_system}{asker}a{answerer}b{end}{asker}c{answerer}"
    assert llm.engine.stop_ids == [made.token_to_id(end)]
    assert llm.chat(CHAT, max_tokens=2).token_ids


def test_m5stack_with_only_a_tiktoken_file(card, load, checkpoint, tmp_path):
    folder = compile_model(checkpoint, tmp_path / "data/qwen2.5-0.5B", tokenizer=False)
    vocab = tiny.tokenizer().get_vocab(with_added_tokens=False)
    ranks = {bytes(map(BYTE_CHARS.index, token)): vocab[token] for token in sorted(vocab, key=vocab.get)}
    (folder / "qwen.tiktoken").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(x), n) for x, n in ranks.items()))
    settings = {"tokenizer_type": 1, "filename_tokenizer_model": "qwen.tiktoken"}
    write_json(tmp_path / "data/models/mode_qwen2.5-0.5B.json", {"mode_param": settings})
    special = {token: len(ranks) + number for number, token in enumerate(tiny.SPECIAL)}
    true = tiktoken.Encoding("tiny", pat_str=tiny.QWEN_SPLIT, mergeable_ranks=ranks, special_tokens=special)
    llm = load(folder)
    for line in filter(str.isascii, corpus()):
        text = f"<|im_start|>user\n{line}<|im_end|>\n<|im_start|>assistant\n"
        assert llm.render(user(line)) == true.encode(text, allowed_special="all")
    assert llm.chat(CHAT, max_tokens=2).token_ids


def test_a_folder_per_chip_with_the_layers_further_down(card, load, checkpoint, cold, tmp_path):
    for name, chip in (("X-AX650", "ax650"), ("X-AX620E", "ax630c")):
        folder = tmp_path / "InternVL" / name
        compile_model(checkpoint, folder / "internvl3-5_axmodel", prefix="qwen3", tokenizer=False, chip=chip)
        tiny.write_vendor_tokenizer(folder / "qwen3_tokenizer.txt", 3)
        nested = {key: f"internvl3-5_axmodel/{value}" for key, value in VENDOR.items() if "filename" in key}
        write_json(folder / "config.json", VENDOR | nested | {"tokenizer_type": "InternVL3_5", "vlm_type": "InternVL3"})
        write_json(folder / "post_config.json", {"enable_temperature": True, "temperature": 0.7})
    for name in ("", "X-AX650", "X-AX650/internvl3-5_axmodel"):
        llm = load(tmp_path / "InternVL" / name)
        assert llm.engine.defaults == {"temperature": 0.7}
        assert prompt_text(llm, user("a")).startswith("<|im_start|>system\nthe system")
        assert_close(llm.logits(IDS), cold(IDS))
    with pytest.raises(ModelError, match="compiled for an ax630c, but this machine runs ax650"):
        load(tmp_path / "InternVL/X-AX620E")
    shutil.rmtree(tmp_path / "InternVL/X-AX650")
    with pytest.raises(ModelError, match="for another chip: X-AX620E"):
        load(tmp_path / "InternVL")


def test_the_build_that_the_config_names_comes_first(card, load, checkpoint, tmp_path):
    root, _ = current_repository(checkpoint, tmp_path / "model")
    compile_model(checkpoint, root / "Q-AX650-C32-P1024", "32:90:0", prefix="qwen3", tokenizer=False)
    shutil.rmtree(root / "short-context")
    assert [load(root, build=name).max_context for name in (None, "p16", "C32")] == [255, 255, 90]


def test_a_folder_without_a_tokenizer_gives_the_hub_id(checkpoint, tmp_path):
    folder = compile_model(checkpoint, tmp_path / "repo/Q-AX620E", prefix="qwen3", tokenizer=False, chip="ax630c")
    with pytest.raises(ModelError, match=r"--tokenizer Qwen/Qwen3-0\.6B"):
        describe(folder.parent, "repo", None, None, lambda: "ax630c")
    (folder / "qwen3_p16_l0_together.axmodel").write_bytes(b"encrypted, so only the name tells")
    with pytest.raises(ModelError, match="built for an ax630c"):
        describe(folder, "repo", checkpoint, None, lambda: "ax650")


@pytest.mark.parametrize("name", ["model.safetensors", "gptq_model-4bit-128g.safetensors"])
def test_a_gptq_checkpoint_gives_its_tokenizer_and_embeddings(card, load, checkpoint, cold, tmp_path, name):
    (compile_model(checkpoint, tmp_path / "model", tokenizer=False) / EMBEDDINGS).unlink()
    weights = (shutil.copytree(checkpoint, tmp_path / "gptq") / "model.safetensors").rename(tmp_path / "gptq" / name)
    packed = {"model.layers.0.mlp.up_proj.qweight": np.zeros((8, 96), np.int32)}
    save_file(load_weights(checkpoint / "model.safetensors") | packed, weights)
    assert_close(load(tmp_path / "model", tokenizer=weights.parent).logits(IDS), cold(IDS))
    with pytest.raises(ModelError, match="quantised"):
        load(weights.parent)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"])
def test_integers_are_never_taken_for_weights(load, checkpoint, tmp_path, name):
    path = shutil.copytree(checkpoint, tmp_path / "packed") / "model.safetensors"
    weights = load_weights(path)
    save_file(weights | {name: np.zeros(weights[name].shape, np.uint8)}, path)
    with pytest.raises(ModelError, match=f"{name} is quantised"):
        load(path.parent)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("q4.gguf", "GGUF file"),
        ("Q4.GGUF", "GGUF file"),
        ("qwen.rkllm", "Rockchip"),
        ("model.onnx", "ONNX"),
        ("qwen.tar.gz", "archive"),
        ("pytorch_model-00001-of-00002.bin", "pickled"),
        ("adapter_model.safetensors", "LoRA adapter"),
    ],
)
def test_another_programs_file_names_its_cause(load, checkpoint, tmp_path, name, cause):
    path = tmp_path / "files" / name
    path.parent.mkdir()
    path.write_bytes(b"\x80")
    for model, tokenizer in ((path, None), (path.parent, None), (checkpoint, path)):
        with pytest.raises(ModelError, match=cause):
            load(model, tokenizer=tokenizer)


def test_ollamas_blobs_are_known_by_their_first_bytes(load, tmp_path):
    (tmp_path / "sha256-0abc").write_bytes(b"GGUF\x03\0\0\0")
    with pytest.raises(ModelError, match="GGUF file"):
        load("sha256-0abc")


def test_any_file_of_a_checkpoint_names_its_tokenizer(load, checkpoint, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json", "model.safetensors"):
        assert load(checkpoint, tokenizer=checkpoint / name).tokenize("red") == tiny.tokenizer().encode("red").ids
    (tmp_path / "spiece.model").touch()
    with pytest.raises(ModelError, match=r"call it tokenizer\.model"):
        load(checkpoint, tokenizer="spiece.model")
    with pytest.raises(ModelError, match="is a checkpoint, and has no compiled build"):
        load(checkpoint, build="int4")
