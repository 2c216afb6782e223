"""What a thread that computes in Python costs a reply, on an emulated driver that sleeps for published call times.

python -m tools.bench_busy_thread
"""

import os
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path

from axllm import LLM
from tests.support.emulator import Driver
from tests.support.emulator.models import hollow_model
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import GROUPS


@contextmanager
def busy_thread(switch_interval):
    before, done = sys.getswitchinterval(), threading.Event()

    def compute():
        while not done.is_set():
            pass

    sys.setswitchinterval(switch_interval)
    thread = threading.Thread(target=compute)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(before)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = hollow_model(folder / "model", qwen_sized_tokenizer(folder / "words"), groups=GROUPS, times="newer")
        for kind in ("chip", "card"):
            driver = Driver(kind, folder / kind)
            os.environ["AXLLM_DRIVER_DIR"] = str(driver.folder)
            with LLM(model, cache_dir=folder / "empty") as llm:
                driver["paced"] = 1
                for interval in (None, 0.005, 0.0002):
                    with busy_thread(interval) if interval else nullcontext():
                        stats = llm.generate([5, 6, 7], max_tokens=30, ignore_eos=True, speculate=False).stats
                    beside = f"a busy thread, switching every {1e3 * interval:g} ms" if interval else "no other thread"
                    print(f"{kind}: {beside:42}{1e3 * stats.time_per_output_token:5.0f} ms a token")


if __name__ == "__main__":
    main()
