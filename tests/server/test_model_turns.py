"""Who waits for whom in the server. It runs in this process, so each step is ordered and each load is counted."""

import asyncio
import base64
import io
import json
import threading
from contextlib import closing

import pytest
from PIL import Image

from axllm.base import pictures
from axllm.server.answers import with_protocol
from axllm.server.app import PROTOCOLS, create_app
from axllm.server.models import Models, Served
from axllm.server.service import Service
from tests.support import user
from tests.support.emulator.models import compile_model
from tests.support.vision_builds import vision_build

MIB = 1 << 20
FILES = 4  # in a model
SPARE, SMALL = 128 * MIB, 50 * MIB  # what the driver keeps free, and room for one of the small models


class Client:
    """One chat. If it `stalls`, it streams and reads nothing, which keeps its model busy until it leaves."""

    def __init__(self, app, model, content="Hello", stalls=False):
        self.answered, self._left, self._stalls = asyncio.Event(), asyncio.Event(), stalls
        self._body = json.dumps({"model": model, "messages": user(content), "max_tokens": 2, "stream": stalls}).encode()
        headers = [(b"content-length", b"%d" % len(self._body))]
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": headers}
        self._task = asyncio.create_task(
            with_protocol(app, PROTOCOLS)(scope | {"query_string": b""}, self._receive, self._send)
        )

    async def _receive(self):
        body, self._body = self._body, None
        if body:
            return {"type": "http.request", "body": body}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if "status" in message:
            self._status = message["status"]
            self.answered.set()
        if self._stalls:
            await self._left.wait()

    async def status(self):
        await asyncio.wait_for(self.answered.wait(), 20)
        if not self._stalls:
            await self._task
        return self._status

    async def leave(self):
        self._left.set()
        await asyncio.wait_for(self._task, 20)


async def until(condition):
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("it never happened")


def in_flight(app):
    return len(app.state.service.models._requests)


def loaded(app):
    return "".join(served.name for served in app.state.service.models.served if served.loaded)


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    return [compile_model(checkpoint, folder / name, size=(50 if name == "z" else 10) * MIB) for name in "abcz"]


@pytest.fixture
def serve(card, folders):
    """Runs `scenario(app)` on a card that holds so many of the models a, b and c, and never z. Gives the loads."""

    def run(scenario, holds, sources=folders):
        card["capacity"] = SPARE + holds * SMALL
        app = create_app(Service(Models([Served(str(source), {}) for source in sources], 16, 32)), None)
        with closing(app.state.service):
            asyncio.run(scenario(app))
        return card["loads"] // FILES

    return run


def test_requests_for_one_model_share_its_load(serve):
    async def scenario(app):
        clients = [Client(app, name) for name in "ab" * 12]
        assert [await client.status() for client in clients] == [200] * 24

    assert serve(scenario, holds=1) == 2


@pytest.mark.parametrize(("patience", "loads"), [(1000, 2), (0, 3)])
def test_a_busy_model_takes_new_requests_until_another_has_waited_too_long(serve, monkeypatch, patience, loads):
    monkeypatch.setattr("axllm.server.models.PATIENCE", patience, raising=False)

    async def scenario(app):
        first = Client(app, "a", stalls=True)
        await first.status()
        other = Client(app, "b")
        await until(lambda: app.state.service.models._admit_until < float("inf"))
        late = Client(app, "a")
        await (late.status() if patience else until(lambda: in_flight(app) == 3))
        await first.leave()
        assert (await other.status(), await late.status()) == (200, 200)

    assert serve(scenario, holds=1) == loads


def test_clients_that_leave_while_they_wait_cost_nothing(serve):
    async def scenario(app):
        first = Client(app, "a", stalls=True)
        await first.status()
        waiting = [Client(app, "bc"[number % 2]) for number in range(47)]
        await until(lambda: in_flight(app) == 48)
        assert await Client(app, "a").status() == 429
        for client in waiting:
            await client.leave()
        assert await Client(app, "a").status() == 200
        await first.leave()
        assert await Client(app, "a").status() == 200

    assert serve(scenario, holds=1) == 1


def test_a_load_that_failed_for_lack_of_memory_is_tried_again(serve, card):
    async def scenario(app):
        card["capacity"] -= SMALL  # as if another program had taken it
        assert await Client(app, "b").status() == 500
        card["capacity"] += SMALL
        assert [await Client(app, name).status() for name in "ab"] == [200, 200]

    assert serve(scenario, holds=1) == 2


def test_a_model_that_can_never_fit_unloads_no_other(serve):
    async def scenario(app):
        assert [await Client(app, name).status() for name in "abzab"] == [200, 200, 500, 200, 200]

    assert serve(scenario, holds=2) == 2


def test_the_first_busy_model_to_end_makes_room(serve):
    async def scenario(app):
        older, newer = Client(app, "a", stalls=True), Client(app, "b", stalls=True)
        assert (await older.status(), await newer.status()) == (200, 200)
        waiting = Client(app, "c")
        await asyncio.sleep(0.5)  # so that it most likely finds both busy
        await newer.leave()
        assert (await waiting.status(), loaded(app)) == (200, "ac")
        await older.leave()

    assert serve(scenario, holds=2) == 3


def test_those_who_wait_are_refused_when_the_server_stops(serve):
    async def scenario(app):
        first = Client(app, "a", stalls=True)
        await first.status()
        waiting = Client(app, "b")
        await until(lambda: in_flight(app) == 2)
        app.state.service.models.stop()
        assert await waiting.status() == 503
        await first.leave()

    assert serve(scenario, holds=1) == 1


def picture(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return [{"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}]


def test_nobody_waits_for_the_large_picture_of_another(serve, checkpoint, tmp_path, monkeypatch):
    decoding, may_end, decode = [], threading.Event(), pictures.upright_rgb

    def slow_if_large(image):
        if image.width > 2000:
            decoding.append(image.width)
            may_end.wait(30)
        return decode(image)

    monkeypatch.setattr(pictures, "upright_rgb", slow_if_large)

    async def scenario(app):
        large = [Client(app, "v", picture(side)) for side in (2100, 2200)]
        await until(lambda: decoding)
        for content in ("Hello", picture(100)):
            assert await Client(app, "v", content).status() == 200
        assert len(decoding) == 1  # two at once would take twice the memory
        may_end.set()
        assert [await client.status() for client in large] == [200, 200]

    serve(scenario, holds=10, sources=[vision_build(checkpoint, tmp_path / "v", "InternVL3")])
