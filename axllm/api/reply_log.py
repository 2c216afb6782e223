"""What the log says about a reply: counts and times, and none of its text."""

import logging
from typing import Any

from axllm.base.results import Reply

log = logging.getLogger(__name__)


def reply_fields(reply: Reply) -> dict[str, Any]:
    usage, stats = reply.usage, reply.stats
    return {
        "finish_reason": reply.finish_reason,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "cached_in_memory": stats.cached_in_memory or None,
        "cached_on_disk": stats.cached_on_disk or None,
        "queue_seconds": stats.queue_time,
        "first_token_seconds": stats.queue_time + stats.time_to_first_token,
    }


def log_reply(reply: Reply) -> None:
    total = reply.stats.queue_time + reply.stats.total_time
    log.info("Reply", extra={"fields": reply_fields(reply) | {"total_seconds": total}})
