"""Small tokenizers with each newer family's rules and control tokens, and the vendor's text file for any of them."""

import base64
import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import ROOT

QWEN_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
MINICPM_TAGS = "<tools> </tools> <function </function> <param </param>"
GEMMA_TAGS = '<|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
CONTROLS = {
    "Qwen3_5": f"<|endoftext|> <|im_start|> <|im_end|> {QWEN_TAGS}".split(),
    "MiniCPM5": f"<s> </s> <|im_start|> <|im_end|> {QWEN_TAGS} {MINICPM_TAGS}".split(),
    "Gemma4": f"<pad> <eos> <bos> <|turn> <turn|> <|think|> <|channel> <channel|> {GEMMA_TAGS}".split(),
}
_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "Qwen3_5": [_CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES],
    "MiniCPM5": [
        r"\p{N}{1,3}",
        _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    ],
}
# Frequent enough to be merged: combining marks, digits and white space are where the families' rules differ.
TELLING = "नमस्ते 1234567 a\n\n  b"


def small_tokenizer(family, size=400):
    """`family` is the vendor's tokenizer_type."""
    made = Tokenizer(models.BPE())
    if family == "Gemma4":
        made.normalizer = normalizers.Replace(" ", "▁")
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        alphabet = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)], "limit_alphabet": 60}
    else:
        if family == "Qwen3_5":
            made.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[family]]
        made.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        made.decoder = decoders.ByteLevel()
        alphabet = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    lines = (ROOT / "tools/data/prose.txt").read_text(encoding="utf-8").splitlines()[:20]
    trainer = trainers.BpeTrainer(vocab_size=size - len(CONTROLS[family]), show_progress=False, **alphabet)
    made.train_from_iterator([*lines, *[TELLING] * 100], trainer)
    described = json.loads(made.to_str())
    described["added_tokens"] = []  # byte tokens are ordinary ones
    described["model"]["byte_fallback"] = family == "Gemma4"
    made = Tokenizer.from_str(json.dumps(described))
    made.add_special_tokens(CONTROLS[family])
    return made


def write_vendor_file(path, made):
    """Kind 3, as the vendor exports a tokenizer.json: every token, and each side of a merge, in base64."""

    def encoded(*tokens):
        return " ".join("b64:" + base64.b64encode(token.encode()).decode() for token in tokens)

    vocab, added = made.get_vocab(), sorted(made.get_added_tokens_decoder())
    merges = [x.split(" ") if isinstance(x, str) else x for x in json.loads(made.to_str())["model"]["merges"]]
    lines = ["430 3", f"{len(added)} 0 0", " ".join(map(str, added)) + " ", f"{len(vocab)} {len(merges)}"]
    lines += [encoded(token) for token in sorted(vocab, key=vocab.get)]
    lines += [encoded(*merge) for merge in merges]
    path.write_bytes(("\n".join(lines) + "\n").encode())
    return path
