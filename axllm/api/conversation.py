"""A chat that keeps its history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, overload

from axllm.api.stream import Stream, on_reply
from axllm.base.errors import InputError
from axllm.base.messages import Message, ToolCall, is_list, parse_messages, with_system
from axllm.base.options import check_options, with_defaults
from axllm.base.parameters import read_switch
from axllm.base.pictures import Picture
from axllm.base.results import Reply

if TYPE_CHECKING:
    from axllm.api.llm import LLM

Turn = str | Mapping[str, Any] | Sequence[Mapping[str, Any] | Message]
Images = Sequence[Any] | None

_MAX_TOOL_ROUNDS = 5


class Conversation:
    """Made by `LLM.conversation`. `messages` is the whole history, and may be edited between turns."""

    def __init__(self, llm: "LLM", system: str | None, options: dict[str, Any]) -> None:
        self.messages = [message.as_dict() for message in with_system([], system)]
        self._llm, self._options = llm, options
        self._stream: Stream | None = None
        self._answers: list[dict[str, Any]] = []  # the assistant's messages of the last turn that joined the history

    @overload
    def send(self, turn: Turn, *, images: Images = None, stream: Literal[False] = False, **options: Any) -> Reply: ...
    @overload
    def send(self, turn: Turn, *, images: Images = None, stream: Literal[True], **options: Any) -> Stream: ...
    def send(self, turn: Turn, *, images: Images = None, stream: bool = False, **options: Any) -> Reply | Stream:
        """Say something: text, or messages such as tool results. `images` go before the text.

        Functions among the `tools` are run, for up to `max_tool_rounds` replies. `facts` go before the question.

        The turn joins the history with its reply, or with the part of it before a cancellation. A turn that is
        refused or fails leaves the history as it was, except that calls which have run stay.
        """
        stream = read_switch("stream", stream)
        said, max_tool_rounds, options = self._prepare(turn, images, options)
        self._settle()
        exchange = _Exchange(self._llm, self.messages, said, self._answers)
        if is_list(options.get("tools")) and any(map(callable, options["tools"])):
            from axllm.api.tool_stream import ToolStream

            self._stream = ToolStream(exchange.start, exchange.record, options, max_tool_rounds)
        else:
            self._stream = exchange.start(options)
            on_reply(self._stream, lambda reply: exchange.record(reply, [reply.message]))
        return self._stream if stream else self._stream.result()

    @property
    def tool_errors(self) -> list[tuple[ToolCall, Exception]]:
        """Each call of the last turn that failed, with its exception."""
        return list(getattr(self._stream, "tool_errors", ()))

    def prefill(self, turn: Turn, *, images: Images = None, **options: Any) -> int:
        """`LLM.prefill` for a turn that is still growing. The history does not change."""
        said, _, options = self._prepare(turn, images, options)
        return self._llm.prefill([*self.messages, *said], **options)

    def cut(self, spoken: str) -> None:
        """Keep only this beginning of the last reply's text. Spacing may differ, and tool calls stay."""
        if not isinstance(spoken, str):
            raise InputError("cut takes the text that was spoken.")
        self._settle()
        wanted = _without_spaces(spoken)
        if not _without_spaces("".join(answer["content"] for answer in self._answers)).startswith(wanted):
            raise InputError(f"The last reply does not begin with {spoken!r:.80}.")
        remaining = len(wanted)
        for answer in self._answers:
            ends = [0, *(at + 1 for at, character in enumerate(answer["content"]) if not character.isspace())]
            kept = min(remaining, len(ends) - 1)
            answer["content"] = answer["content"][: ends[kept]]
            remaining -= kept

    def undo(self) -> list[dict[str, Any]]:
        """Remove and return the last question with all that followed it."""
        self._settle()
        self._answers = []
        last = max((at for at, x in enumerate(self.messages) if x["role"] == "user"), default=len(self.messages))
        removed, self.messages[last:] = self.messages[last:], []
        return removed

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self._settle()
        self._answers = []
        self.messages[:] = takewhile(lambda message: message["role"] in ("system", "developer"), self.messages)

    def _settle(self) -> None:
        """A reply that was left half read ends where its reader stopped."""
        if self._stream:
            self._stream.close()

    def _prepare(self, turn: Turn, images: Images, given: dict[str, Any]) -> tuple[list[Message], int, dict[str, Any]]:
        """The turn's messages with their facts, its most tool rounds, and the options of its requests."""
        facts, max_tool_rounds, options = split_options(with_defaults(given, self._options))
        check_options(request_options(options), {})
        said = _check_turn(turn, images)
        questions = [at for at, message in enumerate(said) if message.role == "user"]
        if not questions and given.get("facts"):
            raise InputError("facts go with a user's message, and this turn has none.")
        # They stay in the history. Taking them out again would change the prefix that the next turn reuses.
        if questions and (text := _facts_as_text(facts() if callable(facts) else facts)):
            said[questions[-1]] = said[questions[-1]].with_preface(text)
        return said, max_tool_rounds, options


@dataclass
class _Exchange:
    """One `send`: what was said, and the one or more replies to it.

    A stream holds this and not the conversation. In a cycle, a dropped conversation would keep its cache rows.
    """

    llm: "LLM"
    history: list[dict[str, Any]]
    unrecorded: list[Message]  # what was said, until the first reply ends
    answers: list[dict[str, Any]]  # the conversation's

    def start(self, options: dict[str, Any]) -> Stream:
        return self.llm.chat([*self.history, *self.unrecorded], stream=True, **options)

    def record(self, reply: Reply, written: list[dict[str, Any]]) -> None:
        """`written` is the assistant's message, and after it the results of its calls."""
        if self.unrecorded:
            # A picture is kept at the size at which the model saw it.
            self.history += [message.as_dict(Picture.shrunk) for message in self.unrecorded]
            self.unrecorded = []
            self.answers.clear()
        if reply.token_ids:  # else it was cancelled before it began
            self.history += written
            self.answers.append(written[0])


def request_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without the two callbacks, which `LLM.chat` takes beside its options."""
    return {name: value for name, value in options.items() if name not in ("progress", "cancel")}


def split_options(given: Mapping[str, Any]) -> tuple[Any, int, dict[str, Any]]:
    """The two options that only a conversation has, checked, and the others."""
    others = dict(given)
    facts, rounds = others.pop("facts", None), others.pop("max_tool_rounds", None)
    if not callable(facts):
        _facts_as_text(facts)
    if rounds is not None and (type(rounds) is not int or rounds < 0):
        raise InputError(f"max_tool_rounds must be a whole number of 0 or more, not {rounds!r:.40}.")
    return facts, _MAX_TOOL_ROUNDS if rounds is None else rounds, others


def _facts_as_text(facts: Any) -> str:
    if isinstance(facts, Mapping):
        return "\n".join(f"{name}: {value}" for name, value in facts.items())
    if facts is not None and not isinstance(facts, str):
        raise InputError(f"facts must be text, a dict, or a function that returns one, not {type(facts).__name__}.")
    return facts or ""


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _check_turn(turn: Turn, images: Images) -> list[Message]:
    if isinstance(turn, str):
        return parse_messages([{"role": "user", "content": turn, "images": images}])
    if images is not None:
        raise InputError("images= goes with a text. A message holds its own pictures, in 'images' or 'content'.")
    return parse_messages([turn] if isinstance(turn, Mapping) else turn)
