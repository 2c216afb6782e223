"""One chat over HTTP takes the short path that docs/architecture.md describes."""

from collections import Counter
from pathlib import Path

import pytest

from tests.support import user
from tests.support.raw_servers import serving

MOST_FILES = 45
# Runs in the server's process. It lists each call of a function of ours, and each run of a Jinja template.
TRACER = """
import os, sys, threading
import axllm

package, log = os.path.dirname(axllm.__file__) + os.sep, open("calls", "w", buffering=1)

def trace(frame, event, argument):
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file.startswith(package):
        log.write(f"{file.removeprefix(package)} {function}\\n")
    elif (file, function) == ("<template>", "root") and frame.f_lineno == frame.f_code.co_firstlineno:
        log.write("template run\\n")

threading.settrace(trace)
sys.settrace(trace)
"""


def calls_of_a_chat(server, text, stream):
    start = Path("calls").stat().st_size
    body = {"model": "tiny", "messages": user(text), "max_tokens": 4, "stream": stream}
    assert server.fetch("/v1/chat/completions", body, Content_Type="application/json").status == 200
    calls = Counter(Path("calls").read_bytes()[start:].decode().splitlines())
    del calls["server/run.py on_tick"]  # the server's timer, which also runs when there is no request
    return calls


@pytest.fixture(scope="module")
def traces(drivers, compiled, tmp_path_factory):
    """The calls of a whole reply, and of a streamed one."""
    folder = tmp_path_factory.mktemp("traces")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("AXLLM_DRIVER_DIR", str(drivers["chip"].folder))
        for name in ("XDG_CACHE_HOME", "AXLLM_CACHE_DIR"):
            patch.setenv(name, str(folder))
        with serving(compiled, before=TRACER) as server:
            calls_of_a_chat(server, "Hello", stream=True)  # the first also imports, and learns about the template
            calls_of_a_chat(server, "green", stream=False)  # a group binds its buffers when it is first used
            return [calls_of_a_chat(server, "red", stream=False), calls_of_a_chat(server, "blue", stream=True)]


def test_a_chat_is_parsed_once_and_rendered_once(traces):
    for calls in traces:
        assert calls["base/messages.py parse_messages"] == 1
        assert calls["base/options.py check_options"] == 1
        assert calls["template run"] == 1


def test_a_chat_enters_few_files(traces):
    for calls in traces:
        files = sorted({call.split()[0] for call in calls} - {"template"})
        assert "device/drivers/chip.py" in files
        assert len(files) <= MOST_FILES, " ".join(files)
