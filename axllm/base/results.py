"""What a request gives back."""

import html
import re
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
    finish_reason: str  # stop, length, tool_calls, runaway, timeout or cancelled
    logprobs: list[Logprob] | None
    cumulative_logprob: float | None
    reasoning_tokens: int = field(default=0, kw_only=True)  # of `token_ids`, those up to the thought's last word
    stop_text: str | None = field(default=None, kw_only=True)  # the one of `stop` that ended it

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
    tool_started: ToolCall | None = None  # a conversation runs this call's function when the next chunk is asked for
    tool_finished: ToolCall | None = None  # its function has returned or raised


@dataclass(frozen=True)
class TranscriptSegment:
    """A phrase, and when it was said, in seconds."""

    start: float
    end: float
    text: str
    token_ids: tuple[int, ...] = field(default=(), repr=False)
    # How sure the model was of the window that holds the phrase, in OpenAI's terms
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


@dataclass(frozen=True)
class Transcript:
    """What was said in a recording, or in one window of it."""

    text: str
    language: str | None  # the spoken one, as a code such as "en". None if none was given and nobody spoke.
    duration: float  # the seconds that it covers
    segments: list[TranscriptSegment]

    def srt(self) -> str:
        """As SubRip subtitles. The format has no escapes, so only an arrow, which would begin a cue, is changed."""
        cues = []
        for number, segment in enumerate(self.segments, 1):
            line = re.sub("-{2,}>", "->", _one_line(segment.text))
            cues.append(f"{number}\n{_clock(segment.start, ',')} --> {_clock(segment.end, ',')}\n{line}\n\n")
        return "".join(cues)

    def vtt(self) -> str:
        """As WebVTT subtitles."""
        cues = ["WEBVTT\n\n"]
        for segment in self.segments:
            line = html.escape(_one_line(segment.text), quote=False)
            cues.append(f"{_clock(segment.start, '.')} --> {_clock(segment.end, '.')}\n{line}\n\n")
        return "".join(cues)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
