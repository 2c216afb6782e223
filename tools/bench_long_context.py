"""What a long context costs the host, at Qwen2.5-1.5B's sizes, on an emulated driver that skips the arithmetic.

python -m tools.bench_long_context [ROUNDS]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np

from axllm import LLM
from axllm.device.drivers import library
from tests.support.emulator import Driver, compile_axllm

CHAT = [{"role": "user", "content": "when does the next ferry leave " * 20}]
REPLY = {"temperature": 0, "ignore_eos": True, "speculate": False}


def measure(kind, model, long_prompt):
    """In a process of its own. The clock is its CPU time, less the emulator's on reading files and making memory."""
    folder = Path(os.environ["AXLLM_DRIVER_DIR"])
    library.COMPILED = folder.parent / library.COMPILED.name
    driver = Driver(kind, folder, compiled=True)

    def clock():
        return process_time() - driver["setup_ns"] / 1e9

    def timed(function):
        start = clock()
        return function(), clock() - start

    with LLM(model) as llm:
        llm.chat(CHAT, max_tokens=1, **REPLY)
        found = {"start-up, s": clock()}
        found["token, ms"] = timed(lambda: llm.chat(CHAT, max_tokens=1000, **REPLY))[1]  # s for 1,000
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        found["memory, MB"] = (peak - driver["host_bytes"]) / 1e6
        if long_prompt:
            system = llm.detokenize(llm.tokenize("the lamp in the hall is on " * 3000)[:13_000])
            chat = [{"role": "system", "content": system}, *CHAT]
            found["store, s"] = timed(lambda: llm.precompute(system))[1]
            llm.reset()
            reply, found["restore, s"] = timed(lambda: llm.chat(chat, max_tokens=1, **REPLY))
            assert reply.usage.cached_tokens >= 13_000
    print(json.dumps(found))


def main(rounds=5):
    from tests.support.emulator.models import hollow_model, pulsar2_groups  # not in the processes that are measured
    from tools.bench_host import qwen_sized_tokenizer

    builds = {
        "2,048 rows": pulsar2_groups(2048, 128, prefill=1152),
        "32,768 rows": pulsar2_groups(32768, 256),
        "32,768 rows, one group of each kind": "256:32767:32512",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compile_axllm(folder)
        words = qwen_sized_tokenizer(folder / "words")
        models = {name: hollow_model(folder / name, words, groups=groups) for name, groups in builds.items()}
        for kind in ("chip", "card"):
            environment = os.environ | Driver(kind, folder / kind).environment() | {"XDG_CACHE_HOME": name}
            results = {name: [] for name in builds}
            for _ in range(rounds):
                for build, model in models.items():
                    with tempfile.TemporaryDirectory() as caches:
                        code = f"from {__spec__.name} import measure; measure{kind, str(model), build == '32,768 rows'}"
                        command, env = [sys.executable, "-c", code], environment | {"AXLLM_CACHE_DIR": caches}
                        results[build].append(json.loads(subprocess.check_output(command, env=env)))
            for build, runs in results.items():
                print(f"{kind}, {build}:", {x: round(np.median([run[x] for run in runs]).item(), 3) for x in runs[0]})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
