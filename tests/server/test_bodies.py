"""Large bodies hold up no small one, and are not kept once they are answered."""

import asyncio
import threading
import weakref

import pytest
from starlette.requests import Request

from axllm.server import guards
from axllm.server.answers import ApiError, outcome_of
from axllm.server.metrics import RequestLog

LARGE = b'"' + b"a" * (1 << 20) + b'"'


def sending(body):
    async def receive():
        return {"type": "http.request", "body": body}

    return receive


def test_a_small_body_is_parsed_while_a_large_one_is(monkeypatch):
    began, may_end, parse = threading.Event(), threading.Event(), guards._parse

    def slow_if_large(data):
        if data == LARGE:
            began.set()
            assert may_end.wait(10)
        return parse(data)

    async def read_both():
        scope = {"type": "http", "headers": []}
        large = asyncio.create_task(guards.read_json(Request(scope, sending(LARGE)), False))
        await asyncio.to_thread(began.wait)
        assert await guards.read_json(Request(scope, sending(b"[1]")), False) == [1]
        may_end.set()
        await large

    monkeypatch.setattr(guards, "_parse", slow_if_large)
    asyncio.run(read_both())


def test_a_full_budget_admits_small_bodies_and_its_memory_is_given_back(monkeypatch):
    async def fill():
        may_end, returned = asyncio.Event(), asyncio.Event()
        monkeypatch.setattr(guards, "return_free_memory", returned.set)

        async def app(scope, receive, send):
            if len((await receive())["body"]) > len(LARGE):
                await may_end.wait()

        budget = guards.BodyBudget(app, with_media=False)
        holder = asyncio.create_task(budget({}, sending(bytes(guards.MAX_TEXT_IN_FLIGHT)), None))
        await asyncio.sleep(0)
        await budget({}, sending(b"{}"), None)
        with pytest.raises(ApiError, match="32 MiB"):
            await budget({}, sending(LARGE), None)
        may_end.set()
        await holder
        await asyncio.wait_for(returned.wait(), 10)

    asyncio.run(fill())


def test_an_open_connection_does_not_keep_its_last_answer():
    kept = weakref.WeakSet()

    async def app(scope, receive, send):
        outcome_of(scope).error = error = ApiError(400, "No.")
        kept.add(error)

    scope = {"client": None, "method": "POST", "path": "/"}
    asyncio.run(RequestLog(app)(scope, None, None))
    assert not kept
