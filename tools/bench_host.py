"""Host time and memory at Qwen2.5-1.5B's sizes, on an emulated driver that skips the arithmetic.

python -m tools.bench_host
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import islice, product
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from axllm import LLM
from axllm.api.precompute import store_tokens
from axllm.base.tensors import BF16
from axllm.cache.file import write_entry
from axllm.device.drivers import library, open_devices
from axllm.device.drivers.library import CallList
from axllm.model.axmodel import read_axmodel
from axllm.model.families import BYTE_CHARS
from tests.support import tiny
from tests.support.emulator import Driver, compile_axllm, read_report
from tests.support.emulator.models import hollow_model

GROUPS = "128:2559:0,512,1024,1536,2048"
SAMPLERS = {
    "greedy": {},
    "top-k 40": {"top_k": 40},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 40, top-p 0.9, repetition penalty": {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
}
ROUNDS = 7


def qwen_sized_vocabulary():
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ("".join(word) for length in (2, 3, 4) for word in product(letters, repeat=length))
    tokens = [*BYTE_CHARS, *islice(words, 151_643 - 256)]
    made = Tokenizer(models.BPE({x: n for n, x in enumerate(tokens)}, [(x[:-1], x[-1]) for x in tokens[256:]]))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(tiny.SPECIAL)
    return made


def qwen_sized_tokenizer(folder):
    return tiny.write_tokenizer(folder, made=qwen_sized_vocabulary())


class WholeCache:
    """The vendor's Python method at its leanest: every input goes up for every call, in one copy each."""

    def __init__(self, model, kind):
        (self.device,), self.kind, self.files = open_devices([]), kind, []
        for path in [*(model / f"qwen2_p128_l{n}_together.axmodel" for n in range(28)), model / "qwen2_post.axmodel"]:
            program = self.device.load(path)
            inputs, outputs = read_axmodel(path).signature[0]  # the driver gives no types
            buffers = [
                [self.device.allocate(x.nbytes + 127 & ~127, bool(n)) for x in side]
                for n, side in enumerate((inputs, outputs))
            ]
            calls = CallList({path.name: program.bind(0, *buffers)})
            self.files.append((calls, *buffers, {x.name: np.full(x.shape, 0, x.dtype) for x in inputs}, outputs))

    def step(self, position):
        device, hidden = self.device, np.zeros((1, 1, 1536), BF16)
        for calls, inputs, outputs, feed, tensors in self.files:
            for buffer, array in zip(inputs, (feed | {"input": hidden}).values(), strict=True):
                if self.kind == "card":  # straight from numpy, as axengine does
                    device._rt.axclrtMemcpy(buffer.address, array.ctypes.data, array.nbytes, 1)
                else:
                    device.write(buffer, 0, array)
            calls.run()
            *rows, hidden = (
                device.read(b, 0, x.nbytes).view(BF16).copy() for b, x in zip(outputs, tensors, strict=True)
            )
            for name, row in zip(("K_cache", "V_cache"), rows, strict=False):
                feed[name][0, position] = row
        return hidden.astype(np.float32).argmax()


def host_ms(driver, steps, step):
    """The median wall time of a step, less the time inside the emulated NPU."""
    times = []
    for number in range(steps):
        start, inside = perf_counter(), driver["run_ns"]
        step(number)
        times.append(1e3 * (perf_counter() - start) - (driver["run_ns"] - inside) / 1e6)
    return median(times)


def decode_ms(driver, llm, options, skip=80):
    """A stream runs ahead of its reader and hands over chunks in bursts, so each sample is a run of 32."""
    llm.reset()
    with llm.generate(tiny.prompt(20), stream=True, ignore_eos=True, speculate=False, **options) as stream:
        list(islice(stream, skip))
        return host_ms(driver, 3, lambda number: list(islice(stream, 32))) / 32


def host_time(driver, model):
    whole, llm, results = WholeCache(model, driver.kind), LLM(model), {}
    driver.script(np.random.RandomState(0).randint(300, 150_000, 2600))
    worst = list(SAMPLERS.values())[-1]
    for _ in range(ROUNDS):
        results.setdefault("whole-cache method", []).append(host_ms(driver, 10, whole.step))
        for name, options in SAMPLERS.items():
            results.setdefault(name, []).append(decode_ms(driver, llm, options))
        results.setdefault("the last, at token 2,500", []).append(decode_ms(driver, llm, worst, 2420))
    for name, times in results.items():
        share = median(results["whole-cache method"]) / median(times)
        print(f"{driver.kind}: {name:42}{median(times):6.2f} ms  1/{share:.0f}")
    llm.reset()
    llm.logits(tiny.prompt(2500))
    driver.zero_counts()
    llm.logits([*tiny.prompt(2500), 1])
    print(f"{driver.kind}: a step counts", {x: driver[x] for x in ("to_device", "to_host", "copies", "synced")})
    whole.device.close()
    llm.close()


def timed(function, rounds=ROUNDS):
    times = []
    for _ in range(rounds):
        start = perf_counter()
        function()
        times.append(1e3 * (perf_counter() - start))
    return median(times)


def caches(driver, model, folder):
    with LLM(model, cache_dir=folder) as llm:
        ids, engine = tiny.prompt(1500), llm.engine
        path = store_tokens(engine, ids, engine.options({}))
        data, copy = (np.ones(path.stat().st_size, np.uint8) for _ in range(2))

        def floor():
            with open(path, "rb", buffering=0) as file:
                file.readinto(data)
            xxhash.xxh3_64_intdigest(data)
            np.copyto(copy, data)

        def restore():
            engine.cache.forget()
            found = engine.cache.restore(engine.runner.new_slot(), np.array(ids), allocate=lambda count: 0)
            assert found["disk"] == 1500

        pairs = [(timed(lambda: engine.call(restore), 1), timed(floor, 1)) for _ in range(15)]
        ours, least = np.median(pairs, axis=0)
        print(f"{driver.kind}: restore 1,500 tokens {ours:.1f} ms; read, checksum and copy {least:.1f} ms")
        print(f"{driver.kind}: the file is {path.stat().st_size / (1500 * 28 * 1024) - 1:.2%} larger than its rows")
        blank = {"identity": {}, "model": "", "text": "", "system": "", "pinned": True, "metadata": {}}
        for seed in range(1, 1000):
            write_entry(
                folder / f"{seed}.safetensors",
                tiny.prompt(1500, seed),
                [np.zeros((2, 1500, 1), BF16)],
                [1],
                {},
                **blank,
            )
        first, warm = (timed(lambda: engine.disk.store.matches(ids), rounds) for rounds in (1, ROUNDS))
        print(f"{driver.kind}: lookup among 1,000 entries {warm:.0f} ms; the first {first:.0f} ms")


PEAK = """
import atexit, re, sys, axllm.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
axllm.cli.main()
"""


def peak_mb(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", PEAK, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return int(done.stderr.split()[-1]) * 1024 / 1e6


def memory(driver, model, folder):
    with LLM(model):
        emulated = driver["host_bytes"] / 1e6
    peak = peak_mb("generate", model, "Hi", "--max-tokens", 2000)
    print(f"host memory for a 2,000-token reply: {peak - emulated:.0f} MB")
    for count in (1000, 10_000):
        (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": f"Row {n}"}) + "\n" for n in range(count)))
        peak = peak_mb("batch", model, folder / "in.jsonl", "-o", folder / "out.jsonl", "--restart", "--max-tokens", 1)
        print(f"host memory for a batch of {count} rows: {peak - emulated:.0f} MB")


def start_up(driver, model, folder):
    def command(*arguments, **env):
        return lambda: subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, env=os.environ | env)

    # The first load of a compiled file is made to fail, which ends the command there.
    env = driver.environment(axclrtEngineLoadFromFile=0) | {"AXEMU_REPORT": str(folder / "report")}
    commands = {
        'python -c "import click"': command("-c", "import click"),
        "axllm --help": command("-m", "axllm", "--help"),
        "axllm generate, up to the first layer load": command("-m", "axllm", "generate", model, "Hi", **env),
    }
    times = np.median([[timed(run, 1) for run in commands.values()] for _ in range(ROUNDS)], axis=0)
    assert read_report(folder / "report")["loads"] == 0
    for name, milliseconds in zip(commands, times, strict=True):
        print(f"{name}: {milliseconds:.0f} ms")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = os.environ["AXLLM_CACHE_DIR"] = str(folder / "empty")
        library.COMPILED = compile_axllm(folder)
        model = hollow_model(folder / "model", qwen_sized_tokenizer(folder / "words"), groups=GROUPS)
        for kind in ("chip", "card"):
            driver = Driver(kind, folder / kind)
            os.environ["AXLLM_DRIVER_DIR"] = str(driver.folder)
            host_time(driver, model)
            caches(driver, model, folder / f"{kind}-cache")
        start_up(driver, model, folder)
        memory(driver, model, folder)


if __name__ == "__main__":
    main()
