"""Drafts and beams, modelled from published call times: recorded replies replayed on the emulated card.

Each task gets a fresh load, and the times are those of the modelled clock.

python -m tools.bench_drafts [TABLE...]
"""

import json
import sys
import tempfile
from pathlib import Path

from axllm import LLM
from axllm.model.locate import locate
from tests.support import tiny
from tests.support.emulator.models import TIMES, hollow_model
from tools.modelled import GROUPS, modelled_card
from tools.record_replies import MODEL, TASKS


def decode_seconds(stats):
    return stats.total_time - stats.time_to_first_token


def replay(driver, model, task):
    """Seconds of decoding without drafts, and with them."""
    messages, seconds = [{"role": "user", "content": task["prompt"]}], []
    for speculate in (False, True):
        with LLM(model) as llm:
            driver.script(llm.render(messages) + task["reply"])
            reply = llm.chat(messages, max_tokens=len(task["reply"]), speculate=speculate)
        assert reply.token_ids == task["reply"]
        seconds.append(decode_seconds(reply.stats))
    return seconds


def beams(driver, model, rows):
    """Four beams against four separate decodes, when the cache grows to this many rows."""
    driver.script([])
    options, ids = {"max_tokens": 25, "ignore_eos": True}, tiny.prompt(rows - 96)
    with LLM(model) as llm:
        alone = decode_seconds(llm.generate(ids, speculate=False, **options).stats)
        return [decode_seconds(llm.generate(ids, beam_width=4, **options).stats) / (4 * alone) for _ in range(2)]


def main():
    tasks, words = json.loads(TASKS.read_text()), locate(MODEL, None, None, lambda: None).folder
    with tempfile.TemporaryDirectory() as folder:
        driver = modelled_card(Path(folder, "driver"))
        for table in sys.argv[1:] or TIMES:
            model = hollow_model(Path(folder, table), words, groups=GROUPS, vocab=49152, times=table)
            if table == "newer":
                first, later = beams(driver, model, 256)
                print(f"four beams / four decodes: {first:.2f} on first use, then {later:.2f}")
            results = [replay(driver, model, task) for task in tasks]
            for kind in ("copy", "open"):
                pairs = [pair for pair, task in zip(results, tasks, strict=True) if task["kind"] == kind]
                plain, drafted = map(sum, zip(*pairs, strict=True))
                each = sorted(without / with_ for without, with_ in pairs)
                spread = f"each {each[0]:.2f} to {each[-1]:.2f}"
                print(f"{table}, {len(pairs)} {kind} tasks: {plain / drafted:.2f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
