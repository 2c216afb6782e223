"""Replies in Ollama's shape: one JSON object, or a stream of them with one to a line."""

import time
from datetime import datetime, timezone

from axllm.decoding.results import Chunk, Reply
from axllm.files import encode_json
from axllm.server.answers import timings
from axllm.server.errors import ApiError
from axllm.server.protocol import Json, ending_json, logprob_json


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(value: Json) -> bytes:
    return encode_json(value) + b"\n"


class OllamaWriter:
    """Writes the answer to one request: for /api/chat if `chat`, else for /api/generate."""

    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        self._model, self._chat = model, chat
        self._calls = 0
        # Clients parse every line as JSON, so neither a comment nor a blank line will do.
        self.keep_alive = _line(self._part(Chunk(0)))

    def whole(self, reply: Reply) -> Json:
        return self._part(reply) | _ending(reply)

    def nothing(self, reason: str) -> Json:
        """The answer to a request that only loads or unloads a model."""
        return self._part(Chunk(0)) | {"done": True, "done_reason": reason}

    def start(self) -> list[bytes]:
        return []

    def chunk(self, chunk: Chunk) -> list[bytes]:
        has_news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        return [_line(self._part(chunk))] if has_news else []

    def end(self, reply: Reply) -> list[bytes]:
        return [_line(self._part(Chunk(0)) | _ending(reply))]

    def error(self, error: ApiError) -> list[bytes]:
        return [_line({"error": error.message})]

    def _part(self, part: Chunk | Reply) -> Json:
        answer: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if part.logprobs:
            answer["logprobs"] = list(map(logprob_json, part.logprobs))
        extras: Json = {"thinking": part.reasoning} if part.reasoning else {}
        if not self._chat:
            return answer | {"response": part.text} | extras
        for call in part.tool_calls:
            # Ollama numbers a call inside its function, and Open WebUI looks for the number beside it.
            function = {"index": self._calls, "name": call.name, "arguments": call.arguments}
            extras.setdefault("tool_calls", []).append({"id": call.id, "index": self._calls, "function": function})
            self._calls += 1
        return answer | {"message": {"role": "assistant", "content": part.text} | extras}


def _ending(reply: Reply) -> Json:
    usage, stats = reply.usage, reply.stats
    # Clients divide the count by this. The first token counts at the others' rate, or at its own if it is alone.
    writing_time = stats.time_per_output_token * usage.completion_tokens or stats.time_to_first_token
    return {
        "done": True,
        **ending_json("done_reason", "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason),
        "total_duration": nanoseconds(stats.queue_time + stats.total_time),
        "load_duration": nanoseconds(stats.queue_time),  # the wait for the model, and for a turn on it
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_eval_duration": nanoseconds(stats.time_to_first_token),
        "eval_count": usage.completion_tokens,
        "eval_duration": nanoseconds(writing_time),
        "dropped_messages": reply.dropped_messages,
        "timings": timings(reply),
    }
