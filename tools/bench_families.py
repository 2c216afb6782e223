"""Host time per token for Qwen3.5, Gemma 4 and two cards, over a plain model with as many layers.

python -m tools.bench_families

The emulated driver skips the arithmetic, and sleeps for the *newer* published call times.
"""

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from axllm import LLM
from axllm.device.drivers import library
from axllm.runtime.checks import take_sound_shortcuts
from tests.support import tiny, tiny_gemma4
from tests.support.emulator import Driver, compile_axllm
from tests.support.emulator.axmodel import HOLLOW_LAYER, write_model
from tests.support.emulator.gemma4 import PER_LAYER_FILES
from tests.support.emulator.models import LAYER_COMPILERS, TIMES, hollow_model
from tests.support.emulator.tables import parse_groups
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import GROUPS

LAYERS, DECODE_MS, *_ = TIMES["newer"]
HIDDEN, VOCAB, PER_LAYER_WIDTH = 1536, 151_936, 256
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": VOCAB, "head_dim": 256}
SIZES |= {"num_key_value_heads": 1}
QWEN35 = tiny.BASE | tiny.HYBRID | SIZES | {"full_attention_interval": 4}
GEMMA4 = tiny_gemma4.CONFIG | SIZES
GEMMA4 |= {
    "layer_types": [tiny_gemma4.SLIDING if (layer + 1) % 5 else tiny_gemma4.FULL for layer in range(LAYERS)],
    "num_kv_shared_layers": LAYERS - 15,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": PER_LAYER_WIDTH,
    "vocab_size_per_layer_input": VOCAB,
}
ROUNDS, TOKENS = 5, 23  # the driver takes the median of the last 21


def build(folder, tokenizer, config=None):
    """A plain hollow model, or one whose layers are those of the config's family."""
    hollow_model(folder, tokenizer, groups=GROUPS, times="newer")
    if config is None:
        return folder
    (folder / "config.json").write_text(json.dumps(config))
    for layer in range(LAYERS):
        signature, _ = LAYER_COMPILERS[config["model_type"]](config, layer, parse_groups(GROUPS), {})
        millis = [DECODE_MS] + [2 * DECODE_MS] * (len(signature) - 1)
        write_model(folder / f"qwen2_p128_l{layer}_together.axmodel", signature, {}, HOLLOW_LAYER, millis)
    if config is GEMMA4:
        shapes = (VOCAB, LAYERS * PER_LAYER_WIDTH), (LAYERS * PER_LAYER_WIDTH, HIDDEN), (PER_LAYER_WIDTH,)
        for (name, dtype), shape in zip(PER_LAYER_FILES.values(), shapes, strict=True):
            np.lib.format.open_memmap(folder / f"{name}.npy", "w+", dtype, shape)  # sparse zeros
    return folder


def load(model, **settings):
    """Layers without arithmetic cannot pass a family's checks, so only the shortcuts are tried."""
    llm = LLM(model, skip_check=True, **settings)
    assert not llm.engine.call(lambda: take_sound_shortcuts(llm.engine.runner, llm.engine.sample_ids(2)))
    return llm


def host_us(driver, llm):
    llm.reset()
    llm.generate(tiny.prompt(100), max_tokens=TOKENS, ignore_eos=True, speculate=False, temperature=0)
    return driver["token_host_ns"] / 1e3


def compare(driver, models):
    with ExitStack() as loaded:
        llms = {name: loaded.enter_context(load(model)) for name, model in models.items()}
        if driver.kind == "card":
            llms["plain, two cards"] = loaded.enter_context(load(models["plain"], devices=[0, 1]))
        for llm in llms.values():  # Gemma 4 remembers its per-layer inputs, so this takes out its own arithmetic
            host_us(driver, llm)
        driver["paced"] = 1
        rounds = [{name: host_us(driver, llm) for name, llm in llms.items()} for _ in range(ROUNDS)]
    for name in llms:
        micros, ratio = median(x[name] for x in rounds), median(x[name] / x["plain"] for x in rounds)
        print(f"{driver.kind}: {name:18}{micros:5.0f} µs a token  {ratio:.2f} times the plain model's", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = os.environ["AXLLM_CACHE_DIR"] = str(folder / "empty")
        library.COMPILED = compile_axllm(folder)
        tokenizer = qwen_sized_tokenizer(folder / "words")
        configs = {"plain": None, "Qwen3.5": QWEN35, "Gemma 4": GEMMA4}
        models = {name: build(folder / name, tokenizer, config) for name, config in configs.items()}
        for kind in ("chip", "card"):
            driver = Driver(kind, folder / kind)
            os.environ["AXLLM_DRIVER_DIR"] = str(driver.folder)
            compare(driver, models)


if __name__ == "__main__":
    main()
