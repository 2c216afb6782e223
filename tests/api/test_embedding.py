"""One LLM inside an application: threads, asyncio and cancellation."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from axllm import LLM, AxllmError, ContextOverflowError, InputError
from tests.support import assert_close, log_softmax, tiny

LONG = {"max_tokens": 12, "ignore_eos": True, "logprobs": True}


def assert_equals_cold(prompt, reply, cold):
    last = reply.logprobs[-1]
    assert_close(last.logprob, log_softmax(cold(prompt + reply.token_ids[:-1]))[last.token_id])


def test_threads_share_one_llm(backend, cold):
    llm, prompts = backend(), [tiny.prompt(20 + 5 * seed, seed) for seed in range(12)]

    def ask(ids):
        stream = llm.generate(ids, stream=True, **LONG)
        return stream.result() if len(ids) % 2 else list(stream) and stream.reply

    with ThreadPoolExecutor(4) as pool:
        for ids, reply in zip(prompts, pool.map(ask, prompts, timeout=60), strict=True):
            assert_equals_cold(ids, reply, cold)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_half_read_stream_blocks_nobody_and_can_go_on(backend, cold, elsewhere):
    llm, one, other = backend(), tiny.prompt(40, 1), tiny.prompt(40, 2)
    stream = llm.generate(llm.embed(one) if elsewhere else one, stream=True, **LONG)
    next(stream), next(stream)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(llm.logits, other).result(30) if elsewhere else llm.logits(other), cold(other))
    assert_equals_cold(one, stream.result(), cold)


def test_progress_and_cancelling_in_prefill_from_another_thread(sim):
    cancel, seen = threading.Event(), []

    def progress(done, total):
        seen.append((done, total))
        if done == 32:
            thread = threading.Thread(target=cancel.set)
            thread.start()
            thread.join()

    reply = sim.generate(tiny.prompt(64), progress=progress, cancel=cancel)
    assert (reply.finish_reason, reply.token_ids, reply.stats.prefill_passes) == ("cancelled", [], 2)
    sim.generate(tiny.prompt(64), progress=progress, max_tokens=1)
    assert [done for done, _ in seen] == [0, 16, 32, 32, 48, 64]
    assert {total for _, total in seen} == {64}


@pytest.mark.parametrize("kind", [{}, {"n": 2}, {"beam_width": 2}, {"best_of": 2}])
def test_a_stream_cancelled_before_it_starts_does_no_work(sim, kind):
    stream = sim.generate("Hello", stream=True, **kind)
    stream.cancel()
    assert {chunk.finish_reason for chunk in stream} == {"cancelled"}
    assert stream.reply.stats.device_time == 0


def test_calling_back_into_the_llm_is_an_error_and_not_a_deadlock(sim):
    with pytest.raises(AxllmError, match="busy"):
        sim.generate("Hello", progress=lambda done, total: sim.logits("red"))
    assert sim.generate("Hello", max_tokens=1).token_ids


def test_closing_during_a_reply(card, compiled):
    llm = LLM(compiled)
    stream = llm.generate("Hello", stream=True, logprobs=True, ignore_eos=True)
    next(stream)

    def hold_until_closed(layer, rows):  # else the reply could end first
        while not llm.engine.worker._closed:
            time.sleep(0.001)

    llm.engine.runner.stack.tap = hold_until_closed
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(stream.result)
        llm.close()
        with pytest.raises(AxllmError, match="closed"):
            rest.result(30)
    with pytest.raises(AxllmError, match="closed"):
        llm.generate("Hello")


def test_closing_from_within_a_pass_waits_for_its_end(driver, compiled):
    llm = LLM(compiled)
    stream = llm.generate("Hello", stream=True, logprobs=True, ignore_eos=True)
    next(stream)  # a request that is still being submitted would only be told that the model is closed
    llm.engine.runner.stack.tap = lambda layer, rows: llm.close()  # as a signal handler would
    with pytest.raises(AxllmError, match="closed during"):
        stream.result()
    assert not driver.live()


def test_asyncio_streams_leave_the_loop_free(sim):
    loop_ran = threading.Event()

    async def read():
        # Prefill goes on only once the loop has run something else, so a blocked loop fails here.
        stream = sim.generate(
            "Hello", stream=True, progress=lambda done, total: waited.append(loop_ran.wait(10)), **LONG
        )
        asyncio.get_running_loop().call_later(0.01, loop_ran.set)
        return "".join([chunk.text async for chunk in stream]), stream.reply

    waited = []
    text, reply = asyncio.run(read())
    assert (text, len(reply.token_ids), set(waited)) == (reply.text, 12, {True})


def test_a_conversation_keeps_only_turns_that_happened(scripted):
    llm = scripted("red green blue")
    talk = llm.conversation("the system")
    talk.send("Hello")
    with pytest.raises(ContextOverflowError):
        talk.send("x" * 300)
    next(talk.send("again", stream=True))
    talk.send("and", max_tokens=2)
    contents = ["the system", "Hello", "red green blue", "again", "red", "and", "red green"]
    assert [message["content"] for message in talk.messages] == contents
    assert [message["content"] for message in talk.undo()] == contents[-2:]
    talk.reset()
    assert len(talk.messages) == 1


def test_statistics_add_up(sim):
    stats = sim.generate(tiny.prompt(32), speculate=False, **LONG).stats
    assert 0 < stats.device_time < stats.total_time == pytest.approx(stats.device_time + stats.host_time)
    assert stats.time_to_first_token + 11 * stats.time_per_output_token == pytest.approx(stats.total_time)
    assert stats.prefill_tokens_per_second == pytest.approx(32 / stats.time_to_first_token)
    assert (stats.prefill_passes, stats.decode_passes, stats.finish_reason) == (2, 11, "length")


def test_unknown_settings_are_refused(checkpoint):
    wrong = {"backnd": "sim", "backend": "gpu", "max_context": 0, "date": "today", "weights": "q4", "build": 1}
    for name, value in (wrong | {"adapters": ["a"], "progress": True, "cache_dir": 5, "tokenizer": 5}).items():
        with pytest.raises(InputError, match=name):
            LLM(checkpoint, **{name: value})
    with pytest.raises(InputError, match="folder"):
        LLM(None)
