"""What sharing passes gains over `--parallel 1`, modelled from published call times.

python -m tools.bench_sharing [TABLE...]
"""

import json
import random
import string
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import axllm.cli
from axllm import LLM
from tests.support.emulator.models import TIMES, hollow_model
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import GROUPS, modelled_card

SIZES = {  # of the models that the call times are for
    "newer": {"hidden": 1024, "width": 1024},
    "older": {"hidden": 1536, "width": 256},
    "small chip": {"hidden": 2048, "width": 512},
}
BATCH_ROWS = 240
GREEDY = {"temperature": 0, "ignore_eos": True}
letters = random.Random(0)


def text(tokens):
    """The benchmarks' tokenizer has one token for each capital letter."""
    return "".join(letters.choices(string.ascii_uppercase, k=tokens))


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def chats(llm, count):
    """A common system prompt of 100 tokens, questions of 20, and replies of 64."""
    system = {"role": "system", "content": text(100)}
    conversations = [[system, {"role": "user", "content": text(20)}] for _ in range(count)]
    return timed(llm.chat_many, conversations, max_tokens=64, **GREEDY)


def batch(model, folder, rows, flags):
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("".join(json.dumps({"prompt": text(20)}) + "\n" for _ in range(rows)))
    flags = ["-o", target, "--raw", "--restart", "--max-tokens", 4, *flags]
    sys.argv = ["axllm", "batch", *map(str, [model, source, *flags])]
    start = time.perf_counter()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors, suppress(SystemExit):
        axllm.cli.main()
    seconds = time.perf_counter() - start
    results = [json.loads(line) for line in target.read_text().splitlines()]
    assert [result["usage"]["completion_tokens"] for result in results] == [4] * rows, errors.getvalue()
    return seconds


def short_request(llm):
    return timed(llm.generate, text(20), max_tokens=4, **GREEDY)


def short_during_long(driver, llm, history):
    """The device really waits here, or the long reply would race ahead whenever this thread is not scheduled."""
    with llm.generate(text(history), stream=True, max_tokens=400, **GREEDY) as long:
        for _ in range(8):
            next(long)
        driver["paced"] = 1
        reader = threading.Thread(target=long.result)
        reader.start()
        time.sleep(0.1)
        seconds = short_request(llm)
        assert reader.is_alive(), "the long reply must still be going on"
        driver["paced"] = 0
        long.cancel()
        reader.join()
    return seconds


def workloads(model, folder, **settings):
    """Seconds for each, from a fresh load."""
    seconds = {}
    for count in (2, 8):
        with LLM(model, **settings) as llm:
            seconds[f"{count} chats"] = chats(llm, count)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    whole, load = (batch(model, folder, rows, flags) for rows in (BATCH_ROWS + 1, 1))
    seconds["batch"] = whole - load
    return seconds


def report(table, model, folder, driver):
    in_turn, shared = workloads(model, folder, parallel=1), workloads(model, folder)
    for name, seconds in shared.items():
        print(f"{table}: {name:26}{seconds:8.2f} s  {in_turn[name] / seconds:.2f}x as fast as --parallel 1", flush=True)
    for history in (100, 900, 1500):
        with LLM(model) as llm:
            alone, seconds = short_request(llm), short_during_long(driver, llm, history)
        name = f"short beside {history} tokens"
        print(f"{table}: {name:26}{seconds:8.2f} s  {seconds / alone:.2f}x its time alone", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        driver, words = modelled_card(folder / "driver"), qwen_sized_tokenizer(folder / "words")
        for table in sys.argv[1:] or TIMES:
            model = hollow_model(folder / table, words, groups=GROUPS, times=table, **SIZES[table])
            report(table, model, folder, driver)


if __name__ == "__main__":
    main()
