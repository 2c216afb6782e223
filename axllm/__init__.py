"""Run language models on Axera NPUs, or on a CPU simulator. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from axllm.base.errors import (
    AxllmError,
    CacheError,
    ContextOverflowError,
    DeviceError,
    InputError,
    InvalidReplyError,
    ModelError,
    ToolError,
)

if TYPE_CHECKING:
    from axllm.api.conversation import Conversation
    from axllm.api.embedder import Embedder
    from axllm.api.llm import LLM
    from axllm.api.stream import Stream
    from axllm.api.transcriber import Transcriber
    from axllm.base.messages import ToolCall
    from axllm.base.results import Choice, Chunk, Logprob, Reply, Transcript, TranscriptSegment
    from axllm.base.stats import Stats, Usage
    from axllm.cache.store import StoredCache

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AxllmError",
    "CacheError",
    "Choice",
    "Chunk",
    "ContextOverflowError",
    "Conversation",
    "DeviceError",
    "Embedder",
    "InputError",
    "InvalidReplyError",
    "Logprob",
    "ModelError",
    "Reply",
    "Stats",
    "StoredCache",
    "Stream",
    "ToolCall",
    "ToolError",
    "Transcriber",
    "Transcript",
    "TranscriptSegment",
    "Usage",
]

# Imported on first use, so that `axllm --help` does not wait for numpy.
_HOMES = {
    "api.llm": ("LLM",),
    "api.conversation": ("Conversation",),
    "api.embedder": ("Embedder",),
    "api.stream": ("Stream",),
    "api.transcriber": ("Transcriber",),
    "base.results": ("Choice", "Chunk", "Logprob", "Reply", "Transcript", "TranscriptSegment"),
    "base.stats": ("Stats", "Usage"),
    "base.messages": ("ToolCall",),
    "cache.store": ("StoredCache",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"axllm.{home}"), name)
    raise AttributeError(f"module 'axllm' has no attribute {name!r}")


def __dir__() -> list[str]:
    """For completion, which would otherwise offer this module's imports and miss the late names."""
    return [*__all__, "__version__"]
