"""The log and /metrics."""

import json
import logging
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from axllm.cli import logs
from tests.support import axllm, user
from tests.support.raw_servers import POST, serving

CHAT = "/v1/chat/completions"
BODY = {"messages": user("Hello SECRET"), "max_tokens": 3, "logit_bias": {120: 100}}
QUOTED = BODY | {"temperature": "SECRET"}  # its error quotes the value


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def log():
    yield logging.getLogger("axllm.test")
    logging.getLogger("axllm").setLevel(logging.NOTSET)


def test_a_line_for_each_request_and_the_same_in_the_metrics(checkpoint):
    with serving(checkpoint, "--log-json") as server:
        replies = [json.loads(server.fetch(CHAT, BODY).text) for _ in range(2)]
        assert "SECRET" in server.fetch(f"{CHAT}?key=SECRET", QUOTED, Authorization="Bearer SECRET").text
        server.fetch(Host="SECRET.test")
        server.fetch("/health")
        families = {x.name: x for x in text_string_to_metric_families(server.fetch("/metrics").text)}
        server.connect(POST + b"Content-Length: 9\r\n\r\n{").close()
        server.fetch("/health")
    lines = entries(server.log)
    assert [line["status"] for line in lines] == [200, 200, 400, 403, 499]
    assert "SECRET" not in server.log and "xxx" not in server.log
    for line, reply in zip(lines, replies, strict=False):
        usage = reply["usage"]
        assert (line["model"], line["prompt_tokens"], line["completion_tokens"]) == ("tiny", usage["prompt_tokens"], 3)
        assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert line["first_token_seconds"] == round(reply["timings"]["time_to_first_token"], 4)
        assert 0 <= line["queue_seconds"] <= line["first_token_seconds"] <= line["total_seconds"]
    assert lines[1]["cached_tokens"] > 0

    refusals = {x.labels["status"]: x.value for x in families["axllm_refusals"].samples}
    assert refusals == {"400": 1, "403": 1}
    histogram = families["axllm_request_duration_seconds"]
    *buckets, count, total = histogram.samples
    seconds = [line["total_seconds"] for line in lines[:2]]
    assert (histogram.type, count.value, total.value) == ("histogram", 2, pytest.approx(sum(seconds), abs=1e-3))
    for bucket in buckets:
        bound = float(bucket.labels["le"])
        assert sum(x < bound for x in seconds) <= bucket.value <= sum(x <= bound for x in seconds)
    assert buckets[-1].labels == {"le": "+Inf"}


def test_a_client_cannot_forge_a_line(checkpoint):
    forged = '\n\r\x0b\x85\u2028\x1b[2J\u202e{0}<red>" status=200'
    with serving(checkpoint, "--log-error-text") as server:
        server.fetch("/" + quote(forged))
    (line,) = server.log.splitlines()
    assert line.isprintable()
    fields = re.findall(r' (\w+)=("(?:\\.|[^"\\])*"|\S+)', line)
    assert [value for name, value in fields if name == "status"] == ["404"]
    assert json.loads(dict(fields)["path"]) == "/" + forged
    assert "Not Found" in dict(fields)["error_text"]


def test_a_pipe_that_nobody_reads_holds_up_no_request(checkpoint):
    with serving(checkpoint, "--log-error-text") as server:
        for _ in range(100):  # three times what a pipe holds
            assert server.fetch("/" + "a" * 2000).status == 404


def test_an_exception_is_logged_without_its_message(log):
    with logs.writing("info", True, Path("log"), error_text=False):
        try:
            int("SECRET")
        except ValueError:
            log.exception("It failed.")
    (line,) = entries(Path("log").read_text())
    assert line["exception"] == "ValueError" and "test_logs.py" in line["stack"] and "SECRET" not in str(line)


def test_the_file_rotates_and_spares_its_neighbours(log, monkeypatch):
    monkeypatch.setattr(logs, "FILE_SIZE", 1000)
    Path("{a}.env").write_text("keep")
    with logs.writing("info", True, Path("{a}"), error_text=False):
        for number in range(200):
            log.info("Reply", extra={"fields": {"prompt_tokens": number}})
    assert Path("{a}.env").read_text() == "keep"
    sizes = [path.stat().st_size for path in Path().glob("{a}*") if path.suffix != ".env"]
    assert len(sizes) == 4 and max(sizes) <= 1000
    assert entries(Path("{a}").read_text())[-1]["prompt_tokens"] == 199


def test_other_commands_import_loguru_only_for_a_log(checkpoint):
    command, env = ["generate", checkpoint, "Hello", "--max-tokens", 2], {"PYTHONPROFILEIMPORTTIME": "1"}
    assert "loguru" not in axllm(*command, env=env).stderr
    assert "loguru" in axllm(*command, "--log-json", "--log-file", "log", env=env).stderr
    assert [line["completion_tokens"] for line in entries(Path("log").read_text())] == [2]
