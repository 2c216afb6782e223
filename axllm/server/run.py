"""Listening, and stopping cleanly."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette

from axllm.base.errors import InputError
from axllm.server.answers import with_protocol
from axllm.server.app import PROTOCOLS
from axllm.server.guards import Access, Connection, Connections
from axllm.server.metrics import RequestLog

_ACCEPTED_AT_ONCE = 32  # so that a burst cannot use up the open files before the cap on connections has seen it
_BACKLOG = 2048
_LAST_ANSWERS = 2.0  # seconds that clients have at shutdown to read what is left
_LAST_WORK = 60  # seconds for the device to end a pass, or the load of one file


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Bound before the model loads, so that a port in use is reported at once. It accepts only afterwards."""
    server = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token should leave when it is made
        server.bind((host, port))
    except OSError as error:
        server.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another {flag} or --host.") from error
    return server


def serve_forever(
    app: Starlette,
    access: Access,
    server_socket: socket.socket,
    ready: Callable[[], None],
    beside: AbstractAsyncContextManager[None],
) -> None:
    """Returns after SIGTERM, SIGHUP or Ctrl-C, when no reply is running any more. `beside` serves another port."""
    service, other_port = app.state.service, AsyncExitStack()
    connections = Connections(service.models.parallel + service.models.max_queue)

    async def drop_stragglers() -> None:
        await asyncio.sleep(_LAST_ANSWERS)
        while True:
            connections.drop_for_shutdown()
            await asyncio.sleep(0.5)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            server_socket.listen(_BACKLOG)  # asyncio has only one number for this and for _ACCEPTED_AT_ONCE
            await other_port.enter_async_context(beside)
            ready()

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            """uvicorn's own would abandon open requests at a second Ctrl-C, and raise each signal again at its end."""
            self.should_exit = True

        async def on_tick(self, counter: int) -> bool:
            connections.drop_stalled()
            return await super().on_tick(counter)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.models.stop()  # else uvicorn would wait for every reply
            dropping = asyncio.create_task(drop_stragglers())
            await super().shutdown(sockets)
            dropping.cancel()
            await other_port.aclose()

    config = uvicorn.Config(
        RequestLog(with_protocol(access.protect(app), PROTOCOLS)),
        http=cast(Any, partial(Connection, connections)),
        loop="asyncio",
        lifespan="off",
        ws="none",
        backlog=_ACCEPTED_AT_ONCE,
        timeout_graceful_shutdown=_LAST_WORK,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,  # else any client on loopback could choose the address that is logged for it
    )
    server = Server(config)
    stop_signals = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        stop_signals.append(signal.SIGHUP)
    for number in stop_signals:
        signal.signal(number, server.handle_exit)
    try:
        server.run([server_socket])
    finally:
        for number in stop_signals:  # the process is ending, and must get to release the device
            signal.signal(number, signal.SIG_IGN)
        service.close()
