"""What the server tells about its requests: a line in the log for each, and sums in /metrics."""

import logging
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from axllm.base.results import Reply
from axllm.base.stats import Totals, log_fields
from axllm.server.answers import Outcome, is_cancelled, outcome_of

CLIENT_LEFT = 499  # nginx's status for it
MAX_PATH = 100  # characters
_POLLED = ("/health", "/metrics", "/v1/models", "/api/tags", "/api/ps", "/api/version")
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)  # seconds
_IN_SECONDS = {
    "time_to_first_token": "first_token_seconds",
    "queue_time": "queue_seconds",
    "device_time": "device_seconds",
    "host_time": "host_seconds",
    "encoder_time": "encoder_seconds",
}

log = logging.getLogger(__name__)

# No label holds a client's text, so there are only so many series.
REGISTRY = CollectorRegistry()
_OURS: dict[str, Any] = {"namespace": "axllm", "registry": REGISTRY}
IN_FLIGHT = Gauge("requests_in_flight", "Running and waiting requests.", **_OURS)
CONNECTIONS = Gauge("connections", "Open connections.", **_OURS)
DROPPED = Counter("dropped_connections", "Connections that the server closed.", ["reason"], **_OURS)
_REFUSALS = Counter("refusals", "Refused requests.", ["status", "code"], **_OURS)
_REPLIES = Counter("requests", "Replies.", ["finish_reason"], **_OURS)
_TRANSCRIPTIONS = Counter("transcriptions", "Recordings that were turned into text.", **_OURS)
_AUDIO = Counter("audio_seconds", "The length of those recordings.", **_OURS)
_SUMS = {key: Counter(_IN_SECONDS.get(key, key), "A sum over all replies.", **_OURS) for key in Totals.KEYS}
_TIMES = {
    name: Histogram(f"request_{name}_seconds", "The times of requests.", buckets=_BUCKETS, **_OURS)
    for name in ("queue", "first_token", "output_token", "duration")
}
for _ending in ("stop", "length", "tool_calls", "runaway", "timeout", "cancelled", "error"):
    _REPLIES.labels(_ending)  # shown from the start, so that a rate sees the first of each
disable_created_metrics()  # type: ignore[no-untyped-call]


def _count_reply(reply: Reply, seconds: float) -> None:
    _REPLIES.labels("cancelled" if is_cancelled(reply) else reply.finish_reason).inc()
    values = vars(reply.usage) | vars(reply.stats)
    for key, counter in _SUMS.items():
        counter.inc(max(0, values[key]))  # a difference of two times can round to less
    _TIMES["duration"].observe(seconds)
    _TIMES["queue"].observe(reply.stats.queue_time)
    if reply.usage.completion_tokens:
        _TIMES["first_token"].observe(reply.stats.queue_time + reply.stats.time_to_first_token)
    if reply.stats.time_per_output_token:
        _TIMES["output_token"].observe(reply.stats.time_per_output_token)


class RequestLog:
    """The outermost middleware, so that it sees every refusal."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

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
            outcome, client = outcome_of(scope), scope["client"][0] if scope["client"] else None
            error = outcome.error  # a stream that fails has already begun with 200
            status = CLIENT_LEFT if left else error.status if error else status
            report(client, scope["method"], scope["path"], outcome, status, perf_counter() - began)
            # An open connection keeps its last scope, and with it the reply, or the body in an error's traceback.
            scope["state"].clear()


def report(client: str | None, method: str, path: str, outcome: Outcome, status: int, seconds: float) -> None:
    """Log and count a request that has ended."""
    error = outcome.error if status != CLIENT_LEFT else None
    code = error.code if error else None
    refused = status >= 400 and status not in (CLIENT_LEFT, 500)
    fields: dict[str, Any] = {
        "client": client,
        "method": method[:16],
        "path": path[:MAX_PATH],  # without the query, where some clients put a key
        "status": status,
        "code": code,
        "model": outcome.model,
    }
    if error and error.message != str(error):  # the client was referred to this log
        fields["cause"] = str(error)
    if refused:
        _REFUSALS.labels(status, code or "other").inc()
    if outcome.reply:
        _count_reply(outcome.reply, seconds)
        fields |= log_fields(outcome.reply.usage, outcome.reply.stats)
    elif outcome.began_reply:
        _REPLIES.labels("error").inc()
    elif outcome.prompt_tokens is not None:
        fields["prompt_tokens"] = outcome.prompt_tokens
    elif outcome.audio_seconds is not None:
        _TRANSCRIPTIONS.inc()
        _AUDIO.inc(outcome.audio_seconds)
        fields["audio_seconds"] = outcome.audio_seconds
    fields["total_seconds"] = seconds
    if status == 500:
        level = logging.ERROR
    elif refused:
        level = logging.WARNING
    else:  # an idle server that is only watched should write nothing to flash
        level = logging.DEBUG if path in _POLLED else logging.INFO
    log.log(level, "Request", extra={"fields": fields, "error_text": error.message if error else None})
