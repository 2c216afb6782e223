"""1,000 mixed requests from 16 clients leave nothing behind.

Objects and allocations are counted, which no noise can blur.
"""

import gc
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from axllm import ContextOverflowError, DeviceError
from tests.support import user
from tests.support.emulator.models import hollow_model

CLIENTS = 16
ACTIONS = ["whole", "whole", "stream", "cancel", "abandon", "overflow", "error", "reset"]
ENDINGS = ["length", "cancelled", "abandoned", "overflow", "device error"]


def test_a_long_run_stays_flat(card, load, checkpoint, tmp_path):
    model = hollow_model(
        tmp_path / "model", checkpoint, groups="16:255:0,64,128", layers=2, hidden=64, width=32, vocab=448
    )
    llm, choose = load(model, cache_memory=0.2), random.Random(0)
    card.script([choose.randrange(97, 103) for _ in range(300)])
    systems = [f"{number} " * 30 for number in range(6)]
    for system in systems[:3]:
        llm.precompute(system)
    kinds = [{}, {}, {"temperature": 1}, {"n": 3}, {"beam_width": 2}, {"json_schema": {"type": "boolean"}}]

    def request(seed):
        """Returns how it ended."""
        choose = random.Random(seed)
        action = choose.choice(ACTIONS)
        messages = [{"role": "system", "content": choose.choice(systems)}]
        messages += user("x" * 300 if action == "overflow" else str(choose.getrandbits(choose.randrange(1, 150))))
        if action == "error":  # it strikes whoever is in that pass
            call, after = choose.choice([card.execute, "axclrtMemcpy"]), choose.randrange(12)
            llm.engine.call(lambda: card.fail(call, after))
        try:
            stream = llm.chat(messages, stream=True, max_tokens=8, **choose.choice(kinds))
            next(stream)
            if action == "abandon":
                return "abandoned"
            {"whole": stream.result, "cancel": stream.cancel, "reset": llm.reset}.get(action, lambda: None)()
            list(stream)
            return stream.reply.finish_reason
        except ContextOverflowError:
            return "overflow"
        except DeviceError:
            return "device error"

    def run(seeds):
        with ThreadPoolExecutor(CLIENTS) as clients:
            endings = Counter(clients.map(request, seeds))
        llm.engine.call(lambda: card.fail(""))
        gc.collect()
        llm.generate([1], max_tokens=1)  # by its end, the scheduler has let go of what was abandoned
        llm.reset()
        gc.collect()
        on_host = threading.active_count(), len(os.listdir("/dev/fd")), sys.getallocatedblocks()
        return endings, (card.live(), card["bytes"]), on_host

    _, on_card, (threads, files, blocks) = run(range(300))
    endings, later_on_card, (later_threads, later_files, later_blocks) = run(range(300, 1300))
    assert all(endings[ending] >= 10 for ending in ENDINGS), endings  # each is about 75 or more on a usual run
    assert later_on_card == on_card
    assert later_threads <= threads  # an earlier test's thread may end meanwhile
    assert later_files <= files
    assert later_blocks - blocks < 900  # one object kept for each request would be more
