"""Who gets in, and what becomes of connections that stall."""

import json
import select
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from axllm.cli.logs import BURST
from axllm.server.guards import Connections
from tests.support import axllm
from tests.support.raw_servers import POST, serving

IMPATIENT = """
from axllm.server import guards
guards.MAX_SILENCE = guards.HEADERS_TIMEOUT = guards.READER_TIMEOUT = 0.5
"""
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))"


@pytest.mark.parametrize("key", ["", " \r"])
def test_an_empty_key_stops_the_command(key):
    assert "AXLLM_API_KEY is empty" in axllm("serve", "m", "--port", 0, env={"AXLLM_API_KEY": key}, status=1).stderr


@pytest.mark.parametrize(("flag", "value"), [("--allow-host", "http://a.test"), ("--allow-origin", "a.test")])
def test_a_host_or_origin_that_could_never_match_is_refused(flag, value):
    assert flag in axllm("serve", "m", "--port", 0, flag, value, status=1).stderr


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_a_keyless_server_keeps_other_sites_out(checkpoint, address):
    named_board = "import socket; socket.gethostname = lambda: 'Board'"
    with serving(checkpoint, "--host", address, before=named_board) as server:
        for host in ("board.a.test", "other.local"):
            assert server.fetch(Host=host).status == 403
        for host in ("localhost", "LOCALHOST:9", "127.0.0.1:9", "[::1]:9", "192.0.2.7:9", "board", "board.local.:9"):
            assert server.fetch(Host=host, Origin=f"http://{host.lower()}").status == 200
        for host in ("a.test", "localhost.a.test", "127.0.0.1.a.test:9", "a.test@localhost", "[", ""):
            assert server.fetch(Host=host).status == 403
        assert server.fetch(Host="a.test", Origin="http://a.test").status == 403
        assert server.fetch(Origin=f"http://127.0.0.1:{server.port}").status == 200
        for origin in ("http://a.test", "null", "http://127.0.0.1:9", f"http://127.0.0.1:{server.port}.a.test"):
            response = server.fetch("/v1/completions", {"prompt": "a"}, Origin=origin)
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (403, None)
            assert "--allow-origin" in json.loads(response.text)["error"]["message"]
        assert "--allow-host" in json.loads(server.fetch("/api/tags", Host="a.test").text)["error"]


def test_allowed_hosts_and_origins(checkpoint):
    flags = ["--allow-host", "Board.test", "--allow-origin", "https://App.test:443/", "--api-key", "key"]
    with serving(checkpoint, *flags) as server:
        assert [server.fetch("/health", Host=host).status for host in ("board.test:80", "a.test")] == [200, 403]
        asks = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        preflight = server.fetch("/v1/completions", method="OPTIONS", Origin="https://app.test", **asks)
        assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (200, "authorization")
        for key, status in (("key", 200), ("wrong", 401)):
            response = server.fetch(Origin="https://app.test", Authorization=f"Bearer {key}")
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, "https://app.test")
        assert server.fetch("/v1/completions", method="OPTIONS", Origin="http://app.test", **asks).status == 403


def test_with_a_key_any_host_and_origin_pass(checkpoint):
    with serving(checkpoint, "--api-key", "key\n") as server:
        assert server.fetch(Host="a.test", Origin="http://b.test", Authorization="Bearer key").status == 200


def test_connections_that_stall_or_trickle_are_closed(checkpoint):
    def trickle(connection):
        for _ in range(300):
            if select.select([connection], [], [], 0.1)[0]:
                return True
            connection.sendall(b"a")

    with serving(checkpoint, before=IMPATIENT) as server:
        with server.connect() as idle, server.connect(POST + b"Content-Length: 999\r\n\r\n{") as half_sent:
            assert idle.recv(100) == b""
            assert half_sent.recv(100).startswith(b"HTTP/1.1 408")
        for start in (POST + b"Slow: ", POST + b"Content-Length: 999\r\n\r\n"):
            with server.connect(start) as connection:
                assert trickle(connection)
        with server.connect(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2500) as never_reads:
            closed = select.poll()
            closed.register(never_reads, select.POLLHUP)
            deadline = time.monotonic() + 60
            while not closed.poll(100):  # the close waits behind the unread answers, but a write is refused at once
                assert time.monotonic() < deadline
                with suppress(ConnectionError):
                    never_reads.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert 'dropped_connections_total{reason="reader_timeout"} 1' in server.fetch("/metrics").text


def test_bytes_that_are_not_http_leave_no_traceback(checkpoint):
    chunked = b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with serving(checkpoint) as server:
        for data in (b"\x16\x03\x01\r\n\r\n", chunked + b"no size\r\n"):
            with server.connect(data) as connection:
                assert connection.recv(100).startswith(b"HTTP/1.1 400")
        with server.connect(chunked) as connection:
            assert connection.recv(1000).startswith(b"HTTP/1.1 404")
            connection.sendall(b"no size\r\n")
            while connection.recv(1000):
                pass


def test_more_connections_than_open_files(checkpoint):
    """They are still open at SIGTERM, too."""
    began = time.monotonic()
    with ExitStack() as held, serving(checkpoint, before=FEW_FILES) as server:
        for number in range(700):
            held.enter_context(server.connect(POST[:20] if number % 4 else POST + b"Content-Length: 999\r\n\r\n{"))
        assert server.fetch("/health").status == 200
        assert server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
    assert server.log.count("Dropped a connection") <= BURST + time.monotonic() - began  # then one a second
    assert "left out" in server.log


def test_the_cap_never_drops_a_client_that_waits_for_its_reply():
    class Connection:
        client = None

        def __init__(self, last_progress, waits_for_client):
            self.last_progress, self.waits_for_client = last_progress, waits_for_client
            self.transport = SimpleNamespace(abort=lambda: dropped.append(last_progress))

    dropped, connections = [], Connections(max_requests=4)
    for number in range(263):
        connections.add(Connection(number, waits_for_client=number >= 4))
    assert dropped == [4, 5, 6]


def test_a_request_beats_the_servers_greedy_default(checkpoint):
    body = {"prompt": "a", "max_tokens": 8, "temperature": 50, "n": 3, "seed": 0}
    with serving(checkpoint, "--top-k", "1") as server:
        answer = server.fetch("/v1/completions", body)
    assert len({choice["text"] for choice in json.loads(answer.text)["choices"]}) == 3
