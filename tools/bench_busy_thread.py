"""What a thread that computes in Python costs a reply, on an emulated driver that sleeps for published call times.

python -m tools.bench_busy_thread

It needs two idle cores, or `chrt -r 1` before it: on a loaded machine, the emulated calls oversleep.
"""

import os
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np

from axllm import LLM
from axllm.device.drivers import library
from tests.support.emulator import Driver, compile_axllm
from tests.support.emulator.models import hollow_model
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import GROUPS

SAMPLERS = {
    "greedy": {},
    "top-k": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
    "top-p": {"top_p": 0.9},
    "top-p, streamed": {"top_p": 0.9, "stream": True},
}
ROUNDS, TOKENS = 3, 12


@contextmanager
def busy_thread():
    done = threading.Event()

    def compute():
        while not done.is_set():
            pass

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def token_ms(llm, options):
    result = llm.generate([5, 6, 7], max_tokens=TOKENS, ignore_eos=True, **options)
    stats = list(result)[-1].stats if options.get("stream") else result.stats
    return 1e3 * stats.time_per_output_token


def compare(llm, name, options, rounds):
    pairs = []
    for _ in range(rounds):
        alone = token_ms(llm, options)
        with busy_thread():
            pairs.append((alone, token_ms(llm, options)))
    alone, beside = map(median, zip(*pairs, strict=True))
    print(f"{name:32}{alone:4.0f} ms a token alone,{beside:4.0f} beside a busy thread: {beside / alone:.2f}x")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = hollow_model(folder / "model", qwen_sized_tokenizer(folder / "words"), groups=GROUPS, times="newer")
        loops = {"C": compile_axllm(folder), "Python": folder / "not compiled"}
        for kind in ("chip", "card"):
            driver = Driver(kind, folder / kind)
            driver.script(np.random.RandomState(0).randint(300, 150_000, 100))  # nothing repeats, so nothing is drafted
            os.environ["AXLLM_DRIVER_DIR"] = str(driver.folder)
            for loop, library.COMPILED in loops.items():
                driver["paced"] = 0
                with LLM(model, cache_dir=folder / "empty") as llm:
                    driver["paced"] = 1
                    for sampler in SAMPLERS if loop == "C" else ["greedy"]:
                        compare(llm, f"{kind}, {loop} loop, {sampler}", SAMPLERS[sampler], ROUNDS if loop == "C" else 1)


if __name__ == "__main__":
    main()
