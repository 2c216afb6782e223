"""What the server tells about its requests: a line in the log for each, and sums in /metrics."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from axllm.base.results import Reply
from axllm.base.stats import Totals, log_fields
from axllm.server.answers import is_cancelled, outcome_of
from axllm.server.limits import Connections, Traffic

CLIENT_LEFT = 499  # nginx's status for it
MAX_PATH = 100  # characters
_POLLED = ("/health", "/metrics", "/v1/models", "/api/tags", "/api/ps", "/api/version")
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, math.inf)  # seconds
_ENDINGS = ("stop", "length", "tool_calls", "runaway", "cancelled", "error")
_IN_SECONDS = {
    "time_to_first_token": "first_token_seconds",
    "queue_time": "queue_seconds",
    "device_time": "device_seconds",
    "host_time": "host_seconds",
    "encoder_time": "encoder_seconds",
}

log = logging.getLogger(__name__)


def _family(name: str, kind: str, samples: Mapping[str, float]) -> Iterator[str]:
    """`samples` are keyed by what follows the name: a suffix, labels, or nothing."""
    yield f"# TYPE axllm_{name} {kind}"
    for rest, value in samples.items():
        yield f"axllm_{name}{rest} {value}"


class _Histogram:
    def __init__(self) -> None:
        self._at_most = dict.fromkeys(_BUCKETS, 0)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._sum += seconds
        for bound in _BUCKETS:
            if seconds <= bound:
                self._at_most[bound] += 1

    def samples(self) -> dict[str, float]:
        samples: dict[str, float] = {}
        for bound, count in self._at_most.items():
            samples[f'_bucket{{le="{"+Inf" if bound == math.inf else bound}"}}'] = count
        return samples | {"_sum": self._sum, "_count": self._at_most[math.inf]}


class Metrics:
    """In Prometheus's text format. No label holds a client's text, so there are only so many series."""

    def __init__(self, traffic: Traffic, connections: Connections) -> None:
        self._traffic, self._connections = traffic, connections
        self._totals = Totals()
        self._endings: Counter[str] = Counter()
        self._refusals: Counter[str] = Counter()  # by labels
        self._histograms = {name: _Histogram() for name in ("queue", "first_token", "output_token", "duration")}

    def count_refusal(self, status: int, code: str | None) -> None:
        self._refusals[f'{{status="{status}",code="{code or "other"}"}}'] += 1

    def count_failure(self) -> None:
        self._endings["error"] += 1

    def count_reply(self, reply: Reply, seconds: float) -> None:
        self._totals.add(reply.usage, reply.stats)
        self._endings["cancelled" if is_cancelled(reply) else reply.finish_reason] += 1
        self._histograms["duration"].add(seconds)
        self._histograms["queue"].add(reply.stats.queue_time)
        if reply.usage.completion_tokens:
            self._histograms["first_token"].add(reply.stats.queue_time + reply.stats.time_to_first_token)
        if reply.stats.time_per_output_token:
            self._histograms["output_token"].add(reply.stats.time_per_output_token)

    def text(self) -> str:
        return "".join(f"{line}\n" for family in self._families() for line in family)

    def _families(self) -> Iterator[Iterable[str]]:
        traffic, connections = self._traffic, self._connections
        endings = {f'{{finish_reason="{ending}"}}': self._endings[ending] for ending in _ENDINGS}
        yield _family("requests_total", "counter", endings)
        yield _family("requests_in_flight", "gauge", {"": traffic.in_flight})
        for key in self._totals.KEYS:
            yield _family(f"{_IN_SECONDS.get(key, key)}_total", "counter", {"": self._totals.sums[key]})
        yield _family("refusals_total", "counter", self._refusals)
        yield _family("connections", "gauge", {"": len(connections.open)})
        dropped = {f'{{reason="{reason}"}}': count for reason, count in connections.dropped.items()}
        yield _family("dropped_connections_total", "counter", dropped)
        for name, histogram in self._histograms.items():
            yield _family(f"request_{name}_seconds", "histogram", histogram.samples())


async def show_metrics(request: Request) -> Response:
    return PlainTextResponse(request.app.state.metrics.text(), media_type="text/plain; version=0.0.4")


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
            fields |= log_fields(outcome.reply.usage, outcome.reply.stats)
        elif outcome.began_reply:
            self._metrics.count_failure()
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
