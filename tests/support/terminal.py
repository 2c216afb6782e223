"""`axllm chat` on a real terminal, whose screen a test can read."""

import json
import os
import re
import time
from pathlib import Path

import pexpect
import pyte

from tests.support import COMMAND


class Terminal:
    def __init__(self, *arguments, env=None):
        self.screen, self.raw = pyte.Screen(120, 100), b""
        self._stream = pyte.ByteStream(self.screen)
        env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | (env or {})
        self.child = pexpect.spawn(
            COMMAND[0], [*COMMAND[1:], "chat", *map(str, arguments)], env=env, dimensions=(100, 120)
        )
        self.wait(r"commands\.\n>$")

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait(self, pattern):
        deadline = time.monotonic() + 60
        while not re.search(pattern, self.text):
            assert time.monotonic() < deadline, self.text
            try:
                self.raw += (data := self.child.read_nonblocking(65536, 0.2))
                self._stream.feed(data)
            except pexpect.TIMEOUT:
                pass

    def enter(self, keys, until):
        self.child.send(keys.encode() + b"\r")
        self.wait(until + r".*\n>$")

    def history(self):
        self.enter("/save chat.json", r"Saved \d+")
        return [message["content"] for message in json.loads(Path("chat.json").read_text("utf-8"))["messages"]]

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert (self.child.exitstatus, b"Traceback" in self.raw + self.child.before) == (0, False)
