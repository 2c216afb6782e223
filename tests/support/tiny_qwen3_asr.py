"""A small random Qwen3-ASR, as a checkpoint and in the folders that are published, and the sounds to play to it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.support import tiny
from tests.support.emulator.axmodel import write_model
from tests.support.emulator.models import EMBEDDINGS, compile_model, write_script
from tests.support.emulator.tables import Group, Tensor

GROUPS = "64:2047:0,64,128,192,256,320,384,448"
# The ids 151669 to 151704 of the published tokenizer_config.json. The last ones are not marked as special.
SPECIAL = "<|audio_start|> <|audio_end|> <tts_pad> <tts_text_bos> <tts_text_eod> <tts_text_bos_single>".split()  # noqa: SIM905
ADDED = [*SPECIAL, "<non_speech>", "<|audio_pad|>", *(f"<blank{n}>" for n in range(1, 28)), "<asr_text>"]
TOKENS = tiny.TOKENS + len(ADDED)
HIDDEN, WIDTH = tiny.BASE["hidden_size"], 32
AUDIO = {
    "d_model": WIDTH,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "downsample_hidden_size": 4,
    "num_mel_bins": 128,
    "n_window": 50,
    "n_window_infer": 800,
    "output_dim": HIDDEN,
}
CASES = {  # seconds, the language that is given, and the words to expect
    "shorter than the least": (0.3, None, ""),
    "whole seconds": (2.0, None, ""),
    "a language and words": (3.337, "de", "the old ferry"),
    "two stretches of attention": (9.51, None, ""),
    "a whole window": (30.0, "en", ""),
}


def sound(seconds, seed=0):
    """Tones that swell and fade as syllables do."""
    random, time = np.random.RandomState(seed), np.arange(round(seconds * 16000)) / 16000
    pitch = np.repeat(random.uniform(200, 900, int(seconds * 2) + 1), 8000)[: len(time)]
    tones = sum(np.sin(2 * np.pi * harmonic * pitch * time) / harmonic for harmonic in (1, 2, 3))
    return (0.2 * tones * np.sin(2 * np.pi * time) ** 4 + random.normal(0, 1e-3, len(time))).astype(np.float32)


def qwen3_tokenizer():
    """Its last token is </think>, as in the vendor's file."""
    described = json.loads(tiny.tokenizer().to_str())
    for token, tag in zip(described["added_tokens"][-6:], [*tiny.TAGS[2:], *tiny.TAGS[:2]], strict=True):
        token["content"] = tag
    return Tokenizer.from_str(json.dumps(described))


def tokenizer():
    made = qwen3_tokenizer()
    made.add_tokens([AddedToken(x, normalized=False, special=x in (*SPECIAL, "<|audio_pad|>")) for x in ADDED])
    return made


def write_checkpoint(folder, thinker=False):
    """Laid out as transformers saves it, or with `thinker`, as Qwen published it."""
    folder = tiny.write_checkpoint(folder, "qwen3")
    text, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config = {"text_config": text, "audio_config": AUDIO, "audio_token_id": tokenizer().token_to_id("<|audio_pad|>")}
    audio = _encoder("audio_tower.proj" if thinker else "multi_modal_projector.linear_")
    if thinker:
        config, tensors = {"thinker_config": config}, {f"thinker.{name}": x for name, x in (tensors | audio).items()}
    else:
        tensors = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
        tensors |= {f"model.{name}": x for name, x in audio.items()}
    save_file(tensors, str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_asr"}))
    return tiny.write_tokenizer(folder, made=tokenizer())


def _encoder(projector):
    random, tensors = np.random.RandomState(3), {}
    channels, inner = AUDIO["downsample_hidden_size"], AUDIO["encoder_ffn_dim"]

    def linear(name, outputs, *inputs, scale=1.0):
        tensors[f"{name}.weight"] = random.normal(0, scale / np.prod(inputs) ** 0.5, (outputs, *inputs))
        tensors[f"{name}.bias"] = random.normal(0, 0.1, outputs)

    def norm(name):
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = random.normal([[1], [0]], 0.1, (2, WIDTH))

    for number, inputs in enumerate((1, channels, channels), 1):
        linear(f"audio_tower.conv2d{number}", channels, inputs, 3, 3, scale=2)
    tensors["audio_tower.conv_out.weight"] = random.normal(0, 0.2, (WIDTH, channels * 16))
    for layer in range(AUDIO["encoder_layers"]):
        name = f"audio_tower.layers.{layer}"
        for side in ("q", "k", "v", "out"):
            linear(f"{name}.self_attn.{side}_proj", WIDTH, WIDTH, scale=1.5)
        linear(f"{name}.fc1", inner, WIDTH)
        linear(f"{name}.fc2", WIDTH, inner)
        norm(f"{name}.self_attn_layer_norm")
        norm(f"{name}.final_layer_norm")
    norm("audio_tower.ln_post")
    linear(f"{projector}1", WIDTH, WIDTH)
    linear(f"{projector}2", HIDDEN, WIDTH)
    return {name: tiny.rounded(x) for name, x in tensors.items()}


def _floats(name, *shape):
    return Tensor(name, shape, np.dtype(np.float32))


def ax650_encoders(hidden=HIDDEN):
    """The vendor's: 30 seconds, time first, with a mask."""
    mask = Tensor("feature_attention_mask", (1, 390), np.dtype(np.uint8))
    return (
        Group([_floats("input_features", 1, 3000, 128)], [_floats("conv_output", 1, 390, WIDTH)]),
        Group([_floats("input_features", 1, 390, WIDTH), mask], [_floats("audio_features", 1, 390, hidden)]),
    )


def ax630c_encoders():
    """Those of yezhihuang-hub/Qwen3-ASR-0.6B_on_Ax630c: 5 seconds, bands first, without a mask."""
    return (
        Group([_floats("input_features", 1, 128, 500)], [_floats("conv_embeds", 1, 65, WIDTH)]),
        Group([_floats("conv_embeds", 1, 65, WIDTH)], [_floats("audio_embeds", 1, 65, HIDDEN)]),
    )


def write_build(checkpoint, folder, groups=GROUPS, encoders=None, replies=None):
    """As the vendor's folder: its config says Qwen3, and its tokenizer lacks the audio tokens.

    With `replies`, which are as for `write_script`, the model writes those whatever it hears.
    """
    folder, is_scripted = Path(folder), replies is not None
    compile_model(checkpoint, folder, groups, prefix="qwen3_asr", mrope=True, scripted=is_scripted)
    if is_scripted:
        write_script(folder, replies)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    for stage, group in enumerate(encoders or ax650_encoders()):
        recipe = {"program": "audio encoder", "checkpoint": str(checkpoint), "stage": stage}
        if is_scripted:
            recipe = {"program": "scripted encoder", "token": tokenizer().token_to_id("<|audio_pad|>")}
        (output,) = group.outputs
        recipe |= {"output": output.name, "shape": output.shape}
        write_model(folder / ("conv_frontend.axmodel", "encoder.axmodel")[stage], [group], recipe)
    tiny.write_vendor_tokenizer(folder / "qwen3_tokenizer.txt", 1, qwen3_tokenizer())
    config = {
        "system_prompt": "you are a helpful assistant.",
        "model_name": "AXERA-TECH/Qwen3-0.6B",
        "url_tokenizer_model": "qwen3_tokenizer.txt",
        "tokenizer_type": "Qwen3",
        "filename_tokens_embed": EMBEDDINGS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
