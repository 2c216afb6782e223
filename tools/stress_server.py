"""64 unruly clients against `axllm serve`, on loopback and the emulated card. Linux only.

python -m tools.stress_server [SECONDS]

It times /health, watches the server's memory, and sends SIGTERM while the clients are still at work.
"""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support import COMMAND, tiny, user
from tests.support.emulator import LIVE, Driver, read_report
from tests.support.emulator.models import hollow_model

CLIENTS = 64
MODELS = ("a", "b", "c")
MIB = 1 << 20
LAYERS, FILE_SIZE = 3, 8 * MIB  # with the output layer, a model has four files
CAPACITY = (128 + 80) * MIB  # what is kept spare for the driver, and two models of the three
SLOW_SCHEMAS = (
    {"type": "string", "pattern": "^(a{1000}){1000}$"},
    {"type": "object", "properties": {f"key{n}": {"type": "integer"} for n in range(10_000)}},
    {"type": "object", "properties": {f"key{n}": {"enum": [n, str(n)]} for n in range(60)}},
)
MAX_HEALTH_SECONDS = 1.0
MAX_GROWTH_MIB = 16


@dataclass
class Result:
    answers: Counter = field(default_factory=Counter)  # by behaviour and status
    served: Counter = field(default_factory=Counter)  # whole replies, by model
    health: list = field(default_factory=list)  # (status, seconds)
    memory: list = field(default_factory=list)  # MiB
    unanswered: int = 0  # clients that waited, and had their connection closed
    stopping: bool = False
    exit_status: int | None = None
    log: str = ""
    driver: dict = field(default_factory=dict)

    def faults(self):
        """Those that do not depend on the machine's speed."""
        checks = {
            "/health failed": any(status != 200 for status, _ in self.health),
            "a request got no answer": self.unanswered,
            "a request got 500": any(status == 500 for _, status in self.answers),
            "a model never answered": set(self.served) != set(MODELS),
            "no model was loaded a second time": self.driver["loads"] <= len(MODELS) * (LAYERS + 1),
            "the exit status is not 0": self.exit_status != 0,
            "the log has a traceback": "Traceback" in self.log,
            "something is left on the device": any(self.driver[name] for name in LIVE),
            "a rule of the driver was broken": self.driver["violations"],
        }
        return [fault for fault, found in checks.items() if found]


def post(body):
    data = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


SLOW_REQUESTS = [
    post({"model": model, "messages": user("a"), "max_tokens": 4, "json_schema": schema})
    for model in MODELS
    for schema in SLOW_SCHEMAS
]
LARGE_REQUEST = post({"model": "a", "messages": user("a" * MIB)})


async def exchange(port, data, leave_after=None):
    """Gives the status, or None for a client that leaves without reading, or is turned away."""
    with suppress(OSError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(data)
            if leave_after is not None:
                writer.transport.pause_reading()
                return await asyncio.sleep(leave_after)
            answer = await asyncio.wait_for(reader.read(), 120)
            return int(answer.split()[1]) if answer else None
        finally:
            writer.transport.abort()


async def client(port, seed, result):
    rng = random.Random(seed)
    while True:
        model = rng.choice(MODELS)
        chat = {"model": model, "messages": user("a" * rng.randrange(1, 200)), "logit_bias": {120: 100}}
        endless = chat | {"stream": True, "logprobs": True, "top_logprobs": 20}
        behaviours = {
            "asks": (post(chat | {"max_tokens": 8}), None),
            "streams": (post(chat | {"max_tokens": 8, "stream": True}), None),
            "disconnects": (post(chat | {"stream": rng.random() < 0.5}), rng.random() / 2),
            "never reads": (post(endless), 3),
            "stalls in the headers": (LARGE_REQUEST[:20], 3),
            "stalls in the body": (LARGE_REQUEST[: MIB // 2], 3),
            "sends a slow schema": (rng.choice(SLOW_REQUESTS), None),
        }
        behaviour = rng.choice(list(behaviours))
        data, leave_after = behaviours[behaviour]
        status = await exchange(port, data, leave_after)
        if result.stopping:
            return
        if status is None and leave_after is None:
            result.unanswered += 1
        result.answers[behaviour, status] += 1
        if (behaviour, status) == ("asks", 200):
            result.served[model] += 1
        await asyncio.sleep(0.1)


async def drive(server, port, result, is_enough):
    clients = [asyncio.create_task(client(port, seed, result)) for seed in range(CLIENTS)]
    while not is_enough(result):
        began = time.perf_counter()
        status = await exchange(port, b"GET /health HTTP/1.0\r\n\r\n")
        result.health.append((status, time.perf_counter() - began))
        resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        result.memory.append(int(resident[1]) / 1024)
        await asyncio.sleep(0.05)
    result.stopping = True
    server.terminate()
    result.exit_status = await asyncio.to_thread(server.wait, 60)
    for task in clients:
        if task.done():
            task.result()  # a request that was never answered
        task.cancel()


def run(folder, driver, checkpoint, is_enough):
    """The clients work until `is_enough(result)`."""
    sizes = {"groups": "16:511:0,256", "layers": LAYERS, "hidden": 64, "width": 32, "vocab": 448, "size": FILE_SIZE}
    models = [hollow_model(folder / name, checkpoint, **sizes) for name in MODELS]
    environment = {name: value for name, value in os.environ.items() if name != "AXLLM_API_KEY"}
    environment |= driver.environment(capacity=CAPACITY, cards=1, exact_usage=1)
    environment |= {"AXEMU_REPORT": str(folder / "report"), "AXLLM_CACHE_DIR": str(folder / "kv")}
    command = [*COMMAND, "serve", *models, "--port", "0", "--log-file", folder / "log"]
    result = Result()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            port = int(re.search(r"Serving .*:(\d+)/v1", server.stderr.readline())[1])
            asyncio.run(drive(server, port, result, is_enough))
        finally:
            server.kill()
        result.log = server.stderr.read() + "".join(path.read_text() for path in folder.glob("log*"))
    result.driver = read_report(folder / "report")
    return result


def main():
    end = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else 120)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        driver, checkpoint = Driver("card", folder / "driver"), tiny.write_checkpoint(folder / "tiny")
        result = run(folder, driver, checkpoint, lambda result: time.monotonic() > end)
    for (behaviour, status), count in sorted(result.answers.items(), key=str):
        print(f"{count:6}  {behaviour}: {status or 'no answer read'}")
    seconds = [seconds for _, seconds in result.health]
    quarters = [float(np.median(part)) for part in np.array_split(result.memory, 4)]
    print(f"/health, {len(seconds)} times: median {np.median(seconds):.3f} s, slowest {max(seconds):.3f} s")
    print("Memory in each quarter of the run, MiB:", *map(round, quarters), f"(peak {max(result.memory):.0f})")
    print(f"Models loaded: {result.driver['loads'] // (LAYERS + 1)}. Log: {len(result.log.splitlines())} lines.")
    print(f"The machine's load was {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    faults = result.faults()
    if max(seconds) > MAX_HEALTH_SECONDS:
        faults.append("/health was slow")
    if quarters[3] - quarters[1] > MAX_GROWTH_MIB:  # the first quarter warms up
        faults.append("memory grew")
    print(*[line for line in result.log.splitlines() if " ERROR " in line][:5], sep="\n")
    sys.exit(f"Failed: {'; '.join(faults)}." if faults else 0)


if __name__ == "__main__":
    main()
