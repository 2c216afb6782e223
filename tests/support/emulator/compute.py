"""The emulated NPU's arithmetic. The C library runs this file in whatever Python process has loaded it."""

import ctypes
import hashlib
import json
import runpy
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_void_p
from functools import lru_cache
from pathlib import Path

import numpy as np

from axllm.model.folder import describe
from axllm.sim.encoders import AUDIO_TOWERS, open_sim_encoder
from axllm.sim.families import open_layer, open_network
from axllm.sim.sessions import PostSession
from axllm.sim.whisper import WhisperNetwork

# This file also runs where the tests cannot be imported.
_tables = runpy.run_path(str(Path(__file__).with_name("tables.py")))
_scripted = runpy.run_path(str(Path(__file__).with_name("scripted.py")))
BF16, SHOWN, HIDDEN = _tables["BF16"], _tables["SHOWN"], _tables["HIDDEN"]
ONNX_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 10: "f2", 12: "u4", 16: BF16}


class Tensor(ctypes.Structure):  # as in core.h
    _fields_ = (
        ("name", ctypes.c_char * 64),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dims", ctypes.c_int32 * 8),
        ("size", ctypes.c_uint32),
    )


@lru_cache(maxsize=8)
def network(checkpoint):
    return open_network(describe(Path(checkpoint), "", None, None, lambda: None))


def layer_program(recipe):
    source = network(recipe["checkpoint"])
    session = open_layer(source, recipe["layer"], recipe["groups"], recipe["mrope"])
    session.thorough = True
    session.set_rank(recipe["rank"])

    def run(feed, group):
        assert np.isin(feed["mask"].view(np.uint16), (SHOWN, HIDDEN)).all(), "a mask holds only 0 and -65536"
        outputs = with_noise(session.run(None, feed, shape_group=group), recipe, group)
        return dict(zip(("K_cache_out", "V_cache_out", "output"), outputs, strict=True))

    return run


def linear_layer_program(recipe):
    """The simulator's recurrent layer, with the state in the build's own type, and with the build's faults."""
    session = open_layer(network(recipe["checkpoint"]), recipe["layer"], recipe["groups"])

    def run(feed, group):
        state_type = feed["K_cache"].dtype
        feed = feed | {"indices": feed["indices"][:1]}
        for name in ("K_cache", "V_cache"):
            ignored = recipe["ignores_state"] and group == 1
            feed[name] = np.zeros(feed[name].shape, np.float32) if ignored else feed[name].astype(np.float32)
        *states, output = session.run(None, feed, shape_group=group)
        if recipe["pad_rows_count"]:
            *states, _ = session.run(None, feed | {"mask": np.ones_like(feed["mask"])}, shape_group=group)
        conv_state, memory = (state.astype(state_type) for state in states)
        (output,) = with_noise([output], recipe, group)
        return {"K_cache_out": conv_state, "V_cache_out": memory, "output": output}

    return run


def with_noise(outputs, recipe, group):
    """A quantised build's groups round differently."""
    if not recipe["noise"]:
        return outputs
    random = np.random.RandomState(group)
    return [(x.astype(np.float32) * random.normal(1, recipe["noise"], x.shape)).astype(BF16) for x in outputs]


def faulty_shared_layer_program(recipe):
    """A layer that reads another's K and V, with one of the faults that `gemma4_layer` lists."""
    sound, fault = layer_program(recipe), recipe["shared_fault"]

    def run(feed, group):
        rows, caches = feed["input"].shape[1], ("K_cache", "V_cache")
        if fault in ("both", "decode" if rows == 1 else "prefill"):
            feed = feed | {name: np.ascontiguousarray(feed[name][:, :, ::-1]) for name in caches}
        outputs = sound(feed, group)
        for name in caches if fault == "overwrites" else ():
            feed[name][0, -rows:] = feed[name][0, -rows:, ::-1].copy()
        return outputs

    return run


def norm_program(recipe):
    """An embedding model's post model. Its logits, if it has any, mean nothing."""
    source = network(recipe["checkpoint"])
    weights = source.norm("model.norm", source.shape.hidden)

    def run(feed, group):
        row = feed["input"].astype(np.float32)
        normed = weights * row / np.sqrt(np.square(row).mean() + 1e-6)
        return {"output": np.zeros((1, 1, source.vocab), BF16), recipe["norm_output"]: normed.astype(BF16)}

    return run


def post_program(recipe):
    if recipe.get("norm_output"):
        return norm_program(recipe)
    session = PostSession(network(recipe["checkpoint"]))

    def run(feed, group):
        (logits,) = session.run(None, feed, shape_group=group)
        if limit := recipe["soft_cap"]:
            logits = (limit * np.tanh(logits.astype(np.float32) / limit)).astype(BF16)
        if not recipe["top_k"]:
            return {"output": logits}
        best = np.argsort(-logits.astype(np.float32), kind="stable")
        return {"indices": best[..., : recipe["top_k"]].astype(np.int32)}

    return run


def encoder_program(recipe):
    encode = open_sim_encoder(describe(Path(recipe["checkpoint"]), "", None, None, lambda: None)).load()

    def run(feed, group):
        outputs = (output.astype(recipe["dtype"]) for output in encode(*feed.values()))
        return dict(zip(recipe["outputs"], outputs, strict=True))

    return run


def audio_encoder_program(recipe):
    """One of Qwen3-ASR's two models. A shorter build, which has its bands first and no mask, is padded to the usual."""
    tower = AUDIO_TOWERS[recipe["stage"]](describe(Path(recipe["checkpoint"]), "", None, None, lambda: None))
    encode, usual, rows = tower.load(), tower.tensors.inputs[0].shape, recipe["shape"][1]

    def run(feed, group):
        x, *masks = feed.values()
        if x.shape != usual:
            x, masks = (x, [np.arange(usual[1]) < rows]) if recipe["stage"] else (x.swapaxes(1, 2), [])
            x = np.pad(x, ((0, 0), (0, usual[1] - x.shape[1]), (0, 0)))
        return {recipe["output"]: encode(x, *masks)[0][:, :rows]}

    return run


def scripted_encoder_program(recipe):
    """Every row is one token's, so that a scripted model can read it."""
    row = _scripted["embeddings"](recipe["token"] + 1, recipe["shape"][-1])[-1]
    return lambda feed, group: {recipe["output"]: row}


def table_encoder_program(recipe):
    """See `write_encoder`."""

    def recorded(pixels):
        with np.load(recipe["table"]) as table:
            close = [np.allclose(pixels, known, rtol=0, atol=1e-4) for known in table["inputs"]]
            assert any(close), "the encoder's input is one of those that were recorded"
            return table["outputs"][close.index(True)]

    def noise(pixels):
        random = np.random.RandomState(list(hashlib.sha256(pixels.tobytes()).digest()))
        return [random.normal(size=shape) for _, shape, _ in recipe["outputs"]]

    def run(feed, group):
        values = (recorded if "table" in recipe else noise)(*feed.values())
        outputs = zip(recipe["outputs"], values, strict=True)
        return {name: value.reshape(shape).astype(dtype) for (name, shape, dtype), value in outputs}

    return run


@lru_cache(maxsize=2)
def whisper_network(checkpoint):
    return WhisperNetwork(Path(checkpoint))


def whisper_encoder_program(recipe):
    source = whisper_network(recipe["checkpoint"])

    def run(feed, group):
        (mel,) = feed.values()
        return dict(zip(recipe["outputs"], joined_heads(source.encode(mel[0])), strict=True))

    return run


def whisper_decoder_program(recipe):
    """As in the vendor's export: `offset` gives only the position, and `mask` alone says which rows are seen."""
    source = whisper_network(recipe["checkpoint"])

    def split_heads(cache):
        return cache.reshape(len(cache), cache.shape[2], source.heads, cache.shape[3] // source.heads).transpose(
            0, 2, 1, 3
        )

    def run(feed, group):
        tokens, self_k, self_v, cross_k, cross_v, offset, mask = feed.values()
        assert np.isin(mask, (0, 1)).all(), "a mask holds only 0 and 1"
        shown = np.flatnonzero(mask == 0)
        cache = source.empty_cache(len(shown) + 1)
        cache[:, 0, :, :-1], cache[:, 1, :, :-1] = split_heads(self_k[:, :, shown]), split_heads(self_v[:, :, shown])
        cross = list(zip(split_heads(cross_k), split_heads(cross_v), strict=True))
        logits = source.logits(source.decode(tokens[0], offset.item(), cache, cross))
        logits += 0 * self_v.max()  # a hidden row has the weight 0, which does not hide a NaN
        return dict(zip(recipe["outputs"], (logits, *joined_heads(cache[:, :, :, -1:])), strict=True))

    return run


def joined_heads(cache):
    """The simulator's Whisper cache as the vendor's K and V, each (layers, 1, rows, width)."""
    layers, _, _, rows, _ = cache.shape
    return cache.transpose(1, 0, 3, 2, 4).reshape(2, layers, 1, rows, -1)


# By a recipe's "program". Each makes a function from a group's inputs to its outputs, both by name.
PROGRAMS = {
    "layer": layer_program,
    "linear layer": linear_layer_program,
    "faulty shared layer": faulty_shared_layer_program,
    "post": post_program,
    "encoder": encoder_program,
    "audio encoder": audio_encoder_program,
    "scripted encoder": scripted_encoder_program,
    "table encoder": table_encoder_program,
    "whisper encoder": whisper_encoder_program,
    "whisper decoder": whisper_decoder_program,
    "scripted layer": _scripted["layer_program"],
    "scripted post": _scripted["post_program"],
}


@lru_cache(maxsize=128)
def load(text):
    recipe = json.loads(text)
    return PROGRAMS[recipe["program"]](recipe)


def view(tensor, address):
    memory = (ctypes.c_char * tensor.size).from_address(address)
    return np.frombuffer(memory, ONNX_TYPES[tensor.type]).reshape(tensor.dims[: tensor.rank])


def without_gaps(mask):
    """For a device that takes from a mask only how far each row sees."""
    mask = mask.view(np.uint16).copy()
    for part in np.split(mask[0], [mask.shape[2] - mask.shape[1]], axis=1):
        part[np.logical_or.accumulate(part[:, ::-1] != HIDDEN, axis=1)[:, ::-1]] = SHOWN
    return mask.view(BF16)


def run(text, group, tensors, addresses, inputs, outputs, plain_masks):
    arrays = [(tensors[i].name.decode(), view(tensors[i], addresses[i])) for i in range(inputs + outputs)]
    feed = dict(arrays[:inputs])
    if plain_masks and "mask" in feed and feed["mask"].ndim == 3:
        feed["mask"] = without_gaps(feed["mask"])
    results = load(text)(feed, group)
    for name, array in arrays[inputs:]:
        array[:] = results[name]


@ctypes.CFUNCTYPE(c_int, c_char_p, c_int, POINTER(Tensor), POINTER(c_void_p), c_int, c_int, c_int)
def callback(*arguments):
    try:
        with np.errstate(all="ignore"):
            run(*arguments)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def install(slot):
    sys.__dict__.setdefault("emulator_callbacks", []).append(callback)  # C holds no reference
    c_void_p.from_address(slot).value = ctypes.cast(callback, c_void_p).value
