"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Any

from axllm.base.messages import Message, ToolCall
from axllm.base.stats import Stats, Usage


@dataclass(frozen=True)
class Logprob:
    """One token under the model's own distribution, before temperature and penalties."""

    token_id: int
    token: str
    logprob: float
    bytes: list[int]  # a token may be part of a character
    top: list["Logprob"] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    index: int = field(compare=False)  # that of its chunks
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    finish_reason: str  # stop, length, tool_calls, runaway or cancelled
    logprobs: list[Logprob] | None
    cumulative_logprob: float | None
    reasoning_tokens: int = field(default=0, kw_only=True)  # of `token_ids`, those up to the thought's last word

    @property
    def message(self) -> dict[str, Any]:
        """This choice as the assistant's turn in a list of messages."""
        return Message("assistant", self.text, self.reasoning, tool_calls=tuple(self.tool_calls)).as_dict()


@dataclass(frozen=True)
class Reply(Choice):
    """The best choice's fields, and all `n` choices, best first."""

    choices: list[Choice]
    usage: Usage
    stats: Stats
    dropped_messages: int = 0  # how many of the oldest trim=True left out of the prompt


@dataclass(slots=True)
class Chunk:
    """What is new in one choice. The stream's last chunk also has `usage` and `stats`."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[Logprob] | None = None
    usage: Usage | None = None
    stats: Stats | None = None
