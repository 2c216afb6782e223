"""Helpers that several test files use."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pytest

from axllm import cli
from tests.support import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
COMMAND = [sys.executable, "-m", "axllm"]
ENCODINGS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines at the end": lambda text: (text + "\n\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}
slow = pytest.mark.skipif("AXLLM_SLOW_TESTS" not in os.environ, reason="AXLLM_SLOW_TESTS is not set")


def runs_on(fixture, always, when_slow):
    """For a test that costs many seconds on each backend."""
    return pytest.mark.parametrize(fixture, [*always, *(pytest.param(x, marks=slow) for x in when_slow)], indirect=True)


def user(text):
    return [{"role": "user", "content": text}]


def recorded_tasks():
    """Prompts with the real SmolLM2-360M-Instruct's replies. The first twelve copy, and the rest are open."""
    return json.loads((ROOT / "tools/data/draft_tasks.json").read_text())


def log_softmax(logits):
    logits = logits[: tiny.TOKENS] if len(logits) == tiny.VOCAB else logits
    return logits - np.logaddexp.reduce(logits)


def assert_close(logits, expected):
    """Within bf16 rounding. One wrong row in the tiny model's cache moves logits by several times this."""
    np.testing.assert_allclose(logits, expected, atol=0.15, rtol=0)


def assert_matches(logits, recorded, tolerance=0.3):
    np.testing.assert_allclose(log_softmax(logits)[recorded["ids"]], recorded["logprobs"], atol=tolerance, rtol=0)


def command_after(code):
    """The command, with this Python code run first in its process."""
    return [sys.executable, "-c", f"{code}\nfrom axllm.cli import main; main()"] if code else COMMAND


def run_in_process(arguments, stdin):
    """Many times quicker than a new process. The streams are real files, as they are after a shell's redirection."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        files = [stack.enter_context(TemporaryFile("w+", encoding="utf-8", errors="replace")) for _ in range(3)]
        files[0].write(stdin)
        files[0].seek(0)
        for name, file in zip(("stdin", "stdout", "stderr"), files, strict=True):
            patch.setattr(sys, name, file)
        patch.setattr(sys, "argv", ["axllm", *arguments])
        status = cli.run(arguments)
        for file in files[1:]:
            file.seek(0)
        return subprocess.CompletedProcess(arguments, status, files[1].read(), files[2].read())


def axllm(*arguments, stdin="", env=None, status=0, before="", process=False):
    """Run the command, which must never show a traceback. `env`, `before` or `process` gives it a new process."""
    arguments = list(map(str, arguments))
    if process or env or before:
        command, env = [*command_after(before), *arguments], os.environ | (env or {})
        done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", env=env, timeout=300)
    else:
        done = run_in_process(arguments, stdin)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr + done.stdout
    return done


def samples():
    """Third-party tokenizer files, which cannot be part of this repository. AXLLM_SAMPLES names their folder."""
    if "AXLLM_SAMPLES" not in os.environ:
        pytest.skip("AXLLM_SAMPLES is not set")
    return Path(os.environ["AXLLM_SAMPLES"])
