"""The emulated compiler: model folders for the emulated driver."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from axllm.model.folder import describe
from axllm.sim.families import open_network
from tests.support.emulator import qwen35, scripted
from tests.support.emulator.axmodel import HOLLOW_LAYER, HOLLOW_POST, write_model
from tests.support.emulator.encoders import compile_encoder
from tests.support.emulator.gemma4 import gemma4_layer, write_per_layer_files
from tests.support.emulator.tables import BF16, attention_layer, attention_widths, layer_group, parse_groups, post_group

SMALL = "16:255:0,16,64,128"
EMBEDDINGS = "model.embed_tokens.weight.bfloat16.bin"
HEADER = "<|im_start|>assistant\n"
# Published call times in ms: layers, decode, post, and prefill by history.
TIMES = {
    "newer": (28, 1.50, 7.9, {0: 2.81, 1024: 5.22}),
    "older": (28, 2.66, 11.5, {0: 7.48, 512: 18.5, 1024: 29.1}),
    "small chip": (32, 6.44, 40.2, {0: 49.6, 512: 94.1}),
}
# By model_type, for families whose layers differ from `attention_layer`.
LAYER_COMPILERS = {"qwen3_5_text": qwen35.compile_layer, "gemma4_text": gemma4_layer}


def pulsar2_groups(context, chunk, prefill=None, decode_step=2048):
    """As llm_build2 makes them from --max_context, --prefill_step_size, --prefill_len and --decode_step_size."""
    decode = [size - 1 for size in (*range(decode_step, context, decode_step), context)]
    histories = range(0, prefill or context - chunk, chunk)
    return f"{chunk}:{','.join(map(str, decode))}:{','.join(map(str, histories))}"


def compile_model(checkpoint, folder, groups=SMALL, *, prefix="qwen2", tokenizer=True, size=0, edit=None, **flags):
    """`groups` may be a list with one table per layer. `edit(layer, signature)` changes what a file declares.

    The flags are rank (a LoRA build), mrope, noise, top_k, post_caps, chip, cores and scripted (see `scripted_model`).
    With norm_output, the post model gives the final norm's row under that name.
    A vision checkpoint also gets its encoder, whose outputs have the type encoder_dtype.
    A family's entry in LAYER_COMPILERS may read more.
    """
    checkpoint, folder = Path(checkpoint), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    network = open_network(describe(checkpoint, "", None, None, lambda: None))
    config = json.loads((checkpoint / "config.json").read_text())
    if "vision_config" in config and config["model_type"].startswith("qwen"):
        flags.setdefault("mrope", True)
    config = config.get("text_config", config)
    hidden, top_k = config["hidden_size"], flags.get("top_k")
    file_options = {"size": size, "chip": flags.get("chip", "ax650"), "cores": flags.get("cores")}
    script = {"folder": str(folder.absolute()), "kv_width": attention_widths(config)[1], "vocab": network.vocab}
    is_scripted = flags.get("scripted", False)
    compile_layer = LAYER_COMPILERS.get(config["model_type"], attention_layer)
    for layer, text in enumerate([groups] * config["num_hidden_layers"] if isinstance(groups, str) else groups):
        table = parse_groups(text)
        signature, changes = compile_layer(config, layer, table, flags)
        signature = edit(layer, signature) if edit else signature
        recipe = {"program": "layer", "checkpoint": str(checkpoint), "layer": layer, "groups": table}
        recipe |= {"rank": flags.get("rank", 0), "mrope": flags.get("mrope", False), "noise": flags.get("noise")}
        recipe |= changes
        if is_scripted:
            recipe = {"program": "scripted layer", "layer": layer, **script}
        name = f"{prefix}_p{table[-1][0]}_l{layer}_together" if table[-1][0] > 1 else f"{prefix}_l{layer}"
        write_model(folder / f"{name}.axmodel", signature, recipe, **file_options)
    recipe = {"program": "post", "checkpoint": str(checkpoint), "top_k": top_k}
    recipe["soft_cap"] = config["final_logit_softcapping"] if flags.get("post_caps") else None
    if is_scripted:
        recipe = {"program": "scripted post", **script}
    recipe["norm_output"] = flags.get("norm_output")
    post = post_group(hidden, network.vocab, top_k, recipe["norm_output"])
    write_model(folder / f"{prefix}_post.axmodel", [post], recipe, **file_options)
    table = network.tensors["model.embed_tokens.weight"].read()
    (scripted.embeddings(*table.shape) if is_scripted else table).astype(BF16).tofile(folder / EMBEDDINGS)
    write_per_layer_files(folder, network.tensors)
    compile_encoder(checkpoint, folder, hidden, np.dtype(flags.get("encoder_dtype", "float32")), **file_options)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json") if tokenizer else ():
        shutil.copyfile(checkpoint / name, folder / name)
    for template in checkpoint.glob("chat_template.*") if tokenizer else ():
        shutil.copy(template, folder)
    return folder


def scripted_model(checkpoint, folder, replies, groups=SMALL, **flags):
    """A build with the checkpoint's sizes and text files that writes `replies`, in this process or another."""
    folder = compile_model(checkpoint, folder, groups, scripted=True, **flags)
    for extra in Path(checkpoint).glob("generation_config.json"):
        shutil.copy(extra, folder)
    write_script(folder, replies)
    return folder


def write_script(folder, replies):
    """`replies` is one reply (text or ids) for every chat turn, or {cue: reply}. Each then ends its turn.

    A cue is text in the prompt, and the one that comes last counts. Its reply begins after the assistant's
    header, or straight after the cue if no header follows. It may be rewritten while the model is loaded.
    """
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def spell(text):
        return "".join(tokenizer.encode(text, add_special_tokens=False).tokens)

    def ids(reply):
        return tokenizer.encode(reply, add_special_tokens=False).ids if isinstance(reply, str) else list(reply)

    replies = replies if isinstance(replies, dict) else {HEADER: replies}
    config = json.loads((folder / "config.json").read_text())
    vocab = config.get("text_config", config)["vocab_size"]
    script = {
        "pieces": [tokenizer.id_to_token(token) or "?" for token in range(vocab)],
        "header": spell(HEADER),
        "replies": [(spell(cue), ids(reply)) for cue, reply in replies.items()],
        "end": tokenizer.token_to_id("<|im_end|>"),
    }
    (folder / scripted.SCRIPT).write_text(json.dumps(script))


def take_calls(folder):
    """What a scripted model's layers were fed since this was last called. The first call starts the recording."""
    path = folder / scripted.RECORD
    lines = path.read_text().splitlines() if path.exists() else []
    path.write_text("")
    return [SimpleNamespace(**json.loads(line)) for line in lines]


def hollow_model(folder, tokenizer, *, groups, layers=28, hidden=1536, width=256, vocab=151936, times=None, size=0):
    """A model that skips the arithmetic, by default of Qwen2.5-1.5B's sizes. `times` names a published table."""
    folder, table = Path(folder), parse_groups(groups)
    folder.mkdir(parents=True, exist_ok=True)
    millis = post = None
    if times:
        layers, decode, post, prefill = TIMES[times]
        (low, first), (high, last) = list(prefill.items())[-2:]
        beyond = {1 << 16: last + (last - first) * ((1 << 16) - high) / (high - low)}
        points = prefill | beyond
        millis = [decode if rows == 1 else np.interp(past, list(points), list(points.values())) for rows, past in table]
    signature = [layer_group(rows, history, hidden, width) for rows, history in table]
    for layer in range(layers):
        write_model(folder / f"qwen2_p128_l{layer}_together.axmodel", signature, {}, HOLLOW_LAYER, millis, size)
    write_model(folder / "qwen2_post.axmodel", [post_group(hidden, vocab)], {}, HOLLOW_POST, post and [post], size)
    with open(folder / EMBEDDINGS, "wb") as file:
        file.truncate(2 * vocab * hidden)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(tokenizer, name), folder / name)
    return folder
