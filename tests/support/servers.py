"""The real server in a process of its own, with a key and clients for it."""

import http.client
import json
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import openai

from tests.support import COMMAND, user
from tests.support.emulator import LIVE, read_report

ON_OFF = {
    "type": "object",
    "properties": {"state": {"enum": ["on", "off"]}},
    "required": ["state"],
    "additionalProperties": False,
}


class Server:
    def __init__(self, process):
        self.process, line = process, process.stderr.readline()
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
        self.wyoming_port = int(line.rpartition(":")[2]) if "Wyoming" in line else None
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="key", max_retries=0)

    def chat(self, text="Hello", **given):
        return self.client.chat.completions.create(**{"model": "", "messages": user(text), "max_tokens": 4} | given)

    def send(self, body=None, path="/v1/chat/completions", key="key"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}"})
        return connection

    def fetch(self, *arguments, **keywords):
        connection = self.send(*arguments, **keywords)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response, text

    def metric(self, name):
        return float(re.search(rf"^axllm_{re.escape(name)} (.*)", self.fetch(path="/metrics")[1], re.M)[1])

    def wait_for(self, in_flight):
        for _ in range(600):
            if self.metric("requests_in_flight") == in_flight:
                return
            time.sleep(0.05)
        raise AssertionError(f"never {in_flight} requests in flight")


@contextmanager
def serving(model, folder, *flags, env=None):
    env = (
        os.environ
        | {"AXLLM_API_KEY": "key", "AXLLM_CACHE_DIR": str(folder), "AXEMU_REPORT": str(folder / "report")}
        | (env or {})
    )
    command = [*COMMAND, "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield Server(process)
        finally:
            process.send_signal(signal.SIGTERM)
            print(errors := process.communicate(timeout=60)[1])
    assert (process.returncode, "Traceback" in errors) == (0, False), errors
    if "AXEMU" in env:
        assert not any(read_report(folder / "report")[name] for name in (*LIVE, "violations"))
