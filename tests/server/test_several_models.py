"""`axllm serve A B ...`: loading on demand, making room, and what one request may take."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from axllm.base.options import Options
from axllm.server.service import _limit_logprobs
from tests.support import axllm, user
from tests.support.emulator import LIVE, read_report
from tests.support.emulator.models import compile_model, hollow_model
from tests.support.servers import serving

MIB = 1 << 20


@pytest.fixture
def three(card, checkpoint, tmp_path):
    """A server whose card holds two of its three models, of 40 MiB each, beside the driver's spare 128."""
    first, *others = (compile_model(checkpoint, tmp_path / name, size=10 * MIB) for name in ("a", "b", "c"))
    with serving(first, tmp_path, *others, env=card.environment(capacity=228 * MIB)) as server:
        yield server


def loads_at_exit(server, folder):
    server.process.send_signal(signal.SIGTERM)
    assert "Traceback" not in server.process.stderr.read()
    assert server.process.wait(30) == 0
    report = read_report(folder / "report")
    assert not any(report[name] for name in (*LIVE, "violations"))
    return report["loads"] // 4  # files in a model


def test_models_are_listed_without_being_loaded_and_a_path_is_no_name(three, tmp_path):
    assert [(model.id, model.max_model_len) for model in three.client.models.list()] == [(x, 255) for x in "abc"]
    for name in ("d", str(tmp_path / "a"), "../a", "./a"):
        with pytest.raises(openai.NotFoundError, match="only a, b, c"):
            three.chat(model=name)
    three.chat(model="c")
    assert loads_at_exit(three, tmp_path) == 1


def test_the_least_recently_used_model_makes_room(three, tmp_path):
    names = ["a", "b", "a:latest", "c", "a", "b"]  # c takes b's place, and then b takes c's
    assert [three.chat(model=name).model for name in names] == ["a", "b", "a", "c", "a", "b"]
    assert loads_at_exit(three, tmp_path) == 4


def test_busy_models_finish_their_replies_before_they_make_room(three, tmp_path):
    def ask(number):
        return three.chat(model="abc"[number % 3], max_tokens=12, extra_body={"ignore_eos": True})

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, range(18), timeout=120))
    assert {reply.usage.completion_tokens for reply in replies} == {12}
    assert loads_at_exit(three, tmp_path) >= 3


@pytest.mark.parametrize("signals", [[signal.SIGHUP], [signal.SIGINT] * 20], ids=["SIGHUP", "Ctrl-C again and again"])
def test_other_signals_stop_the_server_as_sigterm_does(card, checkpoint, tmp_path, signals):
    model = hollow_model(tmp_path / "slow", checkpoint, groups="16:2559:0,2048", hidden=64, vocab=448, times="newer")
    endless = {"messages": user("b"), "logit_bias": {120: 100}}
    with serving(model, tmp_path, "--no-speculate", env=card.environment(paced=1)) as server:
        with closing(server.send(endless)) as connection:
            server.wait_for(1)
            for number in signals:
                server.process.send_signal(number)
                time.sleep(0.02)  # else the system would merge them
            assert connection.getresponse().status == 503
        assert server.process.wait(30) == 0


def test_flags_that_cannot_apply_to_several_models_are_refused(checkpoint):
    assert "Two models are named" in axllm("serve", checkpoint, checkpoint, "--port", 0, status=1).stderr
    assert "--lora belongs" in axllm("serve", checkpoint, checkpoint, "--port", 0, "--lora", "x=y", status=1).stderr


def test_a_reply_without_a_length_is_cut_to_the_limit_of_log_probabilities():
    assert _limit_logprobs(Options(n=64, logprobs=20), context=2047).max_tokens == 44
    assert _limit_logprobs(Options(n=2, logprobs=5), context=2047).max_tokens is None


def test_a_reply_has_a_limit_of_log_probabilities(checkpoint, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20}
    with serving(checkpoint, tmp_path) as server:
        response, text = server.fetch(body | {"n": 64, "max_tokens": 200})
        assert (response.status, json.loads(text)["error"]["code"]) == (400, "too_many_logprobs")
        assert server.fetch(body | {"n": 4, "max_tokens": 3})[0].status == 200
        assert server.fetch(body | {"n": 4, "stop": "x", "logit_bias": {120: 100}})[0].status == 200
