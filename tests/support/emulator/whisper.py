"""Whisper as the vendor publishes it, after `model_convert/export_onnx.py` in ml-inory/whisper.axera."""

import base64
import json
from pathlib import Path

import numpy as np

from tests.support.emulator.axmodel import write_model
from tests.support.emulator.tables import INT32, Group, Tensor

FLOAT32 = np.dtype(np.float32)


def whisper_groups(bands, layers, width, context, vocab):
    """The encoder's tensors, and the decoder's."""

    def pair(name, rows):
        return [Tensor(f"{name}_{part}", (layers, 1, rows, width), FLOAT32) for part in "kv"]

    encoder = Group([Tensor("mel", (1, bands, 3000), FLOAT32)], pair("cross", 1500))
    tokens, offset, mask = (
        Tensor("tokens", (1, 1), INT32),
        Tensor("offset", (1,), INT32),
        Tensor("mask", (context,), INT32),
    )
    inputs = [tokens, *pair("self", context), *pair("cross", 1500), offset, mask]
    return encoder, Group(inputs, [Tensor("logits", (1, 1, vocab), FLOAT32), *pair("this_self", 1)])


def compile_whisper(
    checkpoint, folder, name="tiny", change=lambda encoder, decoder: (encoder, decoder), **file_options
):
    """Writes a checkpoint's four files for the emulated driver, and returns the folder.

    `change` may give the two models other tensors. `file_options` are those of `write_model`.
    """
    checkpoint, folder = Path(checkpoint).absolute(), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _vendor_config(checkpoint, name)
    (folder / f"{name}_config.json").write_text(json.dumps(config, indent=4))
    (folder / f"{name}-tokens.txt").write_text(_token_lines(checkpoint, config["eot"]))
    groups = whisper_groups(
        *(config[key] for key in ("n_mels", "n_text_layer", "n_text_state", "n_text_ctx", "n_vocab"))
    )
    for part, group in zip(("encoder", "decoder"), change(*groups), strict=True):
        recipe = {"program": f"whisper {part}", "checkpoint": str(checkpoint)}
        recipe["outputs"] = [tensor.name for tensor in group.outputs]
        write_model(folder / f"{name}-{part}.axmodel", [group], recipe, **file_options)
    return folder


def _read(checkpoint, name):
    return json.loads((checkpoint / f"{name}.json").read_text(encoding="utf-8"))


def _joined(values):
    return ",".join(map(str, values))


def _vendor_config(checkpoint, name):
    config, generation = _read(checkpoint, "config"), _read(checkpoint, "generation_config")
    ids = {token["content"].strip("<|>"): token["id"] for token in _read(checkpoint, "tokenizer")["added_tokens"]}
    languages = {code.strip("<|>"): token for code, token in generation.get("lang_to_id", {}).items()}
    start, end = ids["startoftranscript"], ids["endoftext"]
    return {
        "model_type": f"whisper-{name}",
        "version": "1",
        "n_mels": config["num_mel_bins"],
        "n_audio_ctx": config["max_source_positions"],
        "n_audio_state": config["d_model"],
        "n_audio_head": config["encoder_attention_heads"],
        "n_audio_layer": config["encoder_layers"],
        "n_vocab": config["vocab_size"],
        "n_text_ctx": config["max_target_positions"],
        "n_text_state": config["d_model"],
        "n_text_head": config["decoder_attention_heads"],
        "n_text_layer": config["decoder_layers"],
        "sot_sequence": _joined([start, languages["en"], ids["transcribe"]] if languages else [start]),
        "all_language_tokens": _joined(languages.values()),
        "all_language_codes": _joined(languages),
        "sot": start,
        "sot_index": 0,
        "eot": end,
        "blank_id": generation["begin_suppress_tokens"][0],
        "is_multilingual": int(bool(languages)),
        "no_speech": ids["notimestamps"] - 1,
        "non_speech_tokens": _joined(token for token in generation["suppress_tokens"] if token < end),
        "transcribe": ids["transcribe"],
        "translate": ids["translate"],
        "sot_prev": ids["startofprev"],
        "sot_lm": ids["startoflm"],
        "no_timestamps": ids["notimestamps"],
    }


def _token_lines(checkpoint, end):
    """tiktoken's format. Hugging Face spells each byte as a printable character, as GPT-2 did."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}
    vocabulary = sorted((token, text) for text, token in _read(checkpoint, "tokenizer")["model"]["vocab"].items())
    # OpenAI's multilingual file ends with a token of no bytes, which it spells "=".
    spelled = ((base64.b64encode(bytes(map(byte_of.get, text))).decode() or "=", token) for token, text in vocabulary)
    return "".join(f"{text} {token}\n" for text, token in spelled if token < end)
