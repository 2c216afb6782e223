"""One line in the log for each request, and its part in the metrics."""

import logging
from time import perf_counter
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from axllm.jobs.reply_log import reply_fields
from axllm.server.answers import outcome_of
from axllm.server.metrics import Metrics

CLIENT_LEFT = 499  # nginx's status for it
MAX_PATH = 100  # characters
_POLLED = ("/health", "/metrics", "/v1/models", "/api/tags", "/api/ps", "/api/version")

log = logging.getLogger(__name__)


class RequestLog:
    """The outermost middleware, so that it sees every refusal."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = perf_counter(), 500
        answered = left = False

        async def receive_watched() -> Message:
            nonlocal left
            message = await receive()
            if message["type"] == "http.disconnect" and not answered:
                left = True
            return message

        async def send_watched(message: Message) -> None:
            nonlocal status, answered
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                answered = True
            await send(message)

        try:
            await self._app(scope, receive_watched, send_watched)
        finally:
            error = outcome_of(scope).error  # a stream that fails has already begun with 200
            self._report(scope, CLIENT_LEFT if left else error.status if error else status, perf_counter() - began)
            # An open connection keeps its last scope, and with it the reply, or the body in an error's traceback.
            scope["state"].clear()

    def _report(self, scope: Scope, status: int, seconds: float) -> None:
        outcome = outcome_of(scope)
        error = outcome.error if status != CLIENT_LEFT else None
        code = error.code if error else None
        refused = status >= 400 and status not in (CLIENT_LEFT, 500)
        fields: dict[str, Any] = {
            "client": scope["client"][0] if scope["client"] else None,
            "method": scope["method"][:16],
            "path": scope["path"][:MAX_PATH],  # without the query, where some clients put a key
            "status": status,
            "code": code,
            "model": outcome.model,
        }
        if error and error.message != str(error):  # the client was referred to this log
            fields["cause"] = str(error)
        if refused:
            self._metrics.count_refusal(status, code)
        if outcome.reply:
            self._metrics.count_reply(outcome.reply, seconds)
            fields |= reply_fields(outcome.reply)
        elif outcome.prompt_tokens is not None:
            fields["prompt_tokens"] = outcome.prompt_tokens
        fields["total_seconds"] = seconds
        if status == 500:
            level = logging.ERROR
        elif refused:
            level = logging.WARNING
        else:  # an idle server that is only watched should write nothing to flash
            level = logging.DEBUG if scope["path"] in _POLLED else logging.INFO
        log.log(level, "Request", extra={"fields": fields, "error_text": error.message if error else None})
