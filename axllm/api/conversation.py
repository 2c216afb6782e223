"""A chat that keeps its history, and runs the functions that the model calls."""

import _thread
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from itertools import takewhile
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import Unpack

from axllm.api.engine import Engine, split_callbacks
from axllm.api.stream import Stream
from axllm.api.trimming import ANY_QUESTION
from axllm.base.errors import AxllmError, ContextOverflowError, InputError
from axllm.base.messages import Message, ToolCall, parse_messages, with_system
from axllm.base.options import ChatOptions, Options, Parameter, read_switch, with_defaults
from axllm.base.pictures import Picture
from axllm.base.results import Choice, Chunk, Reply
from axllm.base.stats import Usage, stats_of_rounds
from axllm.scheduler.task import Request, WorkAhead

if TYPE_CHECKING:
    from axllm.api.toolbox import Toolbox

Said = str | Mapping[str, Any] | Sequence[Mapping[str, Any] | Message]
Images = Sequence[Any] | None
Facts = str | Mapping[str, object]
History = list[dict[str, Any]]  # dicts, since the caller may edit and save them

_MAX_TOOL_ROUNDS = 5
_UNFINISHED = "Error: The turn was interrupted before this call finished."
_UNUSABLE = "The call was made, but its result cannot be shown."
_BETWEEN_ROUNDS = "\n"
_PAUSE = 0.1  # seconds after a turn; a program that sends the next at once should not find a pass in its way


class TurnOptions(ChatOptions, total=False):
    facts: Facts | Callable[[], Facts | None] | None
    max_tool_rounds: int | None


class Conversation:
    """Made by `LLM.conversation`. `messages` is the whole history, and may be edited between turns."""

    def __init__(self, engine: Engine, system: str | None, options: TurnOptions) -> None:
        shared, _, _ = split_callbacks(_split_options(options)[2])
        engine.options(shared)  # a bad one raises now, and not in every turn
        self.messages = [message.as_dict() for message in with_system([], system)]
        self._engine, self._options = engine, options
        self._stream: Stream | None = None
        self._toolbox: Toolbox | None = None
        self._answers: History = []  # the assistant's messages of the last turn that joined the history
        self._ahead = ReadAhead(engine)

    @overload
    def send(
        self, turn: Said, *, images: Images = None, stream: Literal[False] = False, **options: Unpack[TurnOptions]
    ) -> Reply: ...
    @overload
    def send(
        self, turn: Said, *, images: Images = None, stream: Literal[True], **options: Unpack[TurnOptions]
    ) -> Stream: ...
    @overload
    def send(
        self, turn: Said, *, images: Images = None, stream: bool, **options: Unpack[TurnOptions]
    ) -> Reply | Stream: ...
    def send(
        self, turn: Said, *, images: Images = None, stream: bool = False, **options: Unpack[TurnOptions]
    ) -> Reply | Stream:
        """Say something: text, or messages such as tool results. `images` go before the text.

        Functions among the `tools` are run, for up to `max_tool_rounds` replies. `facts` go before the question.

        The turn joins the history with its reply, or with the part of it before a cancellation. A turn that is
        refused or fails leaves the history as it was, except that calls which have run stay.
        """
        stream = read_switch("stream", stream)
        said, max_rounds, given = self._read_turn(turn, images, options)
        given, progress, cancel = split_callbacks(given)
        parsed, toolbox = self._engine.options(given), None
        if functions := [tool for tool in given.get("tools") or () if callable(tool)]:
            from axllm.api.toolbox import Toolbox  # it imports pydantic, which is slow

            if parsed.n > 1:
                raise InputError("A conversation runs the functions of one reply, so n must be 1.")
            toolbox = Toolbox(functions)
        self._settle()
        self._ahead.options = parsed
        rounds = Turn(self._engine, self.messages, self._answers, said, parsed, toolbox, max_rounds, self._ahead)
        self._stream, self._toolbox = self._engine.submit(rounds.request(), progress, cancel, turn=rounds), toolbox
        return self._stream if stream else self._stream.result()

    @property
    def tool_errors(self) -> list[tuple[ToolCall, Exception]]:
        """Each call of the last turn that failed, with its exception."""
        return list(self._toolbox.errors) if self._toolbox else []

    def prefill(self, turn: Said, *, images: Images = None, **options: Unpack[TurnOptions]) -> int:
        """`LLM.prefill` for a turn that is still growing. The history does not change."""
        said, _, given = self._read_turn(turn, images, options)
        given, progress, cancel = split_callbacks(given)
        messages = parse_messages([*self.messages, *said])
        self._ahead.stop()  # this goes on from where that has come
        return self._engine.prefill(messages, self._engine.options(given), progress, cancel)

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
        self._ahead.start(self.messages)

    def undo(self) -> History:
        """Remove and return the last question with all that followed it."""
        self._settle()
        self._answers = []
        last = max((at for at, x in enumerate(self.messages) if x["role"] == "user"), default=len(self.messages))
        removed, self.messages[last:] = self.messages[last:], []
        self._ahead.start(self.messages)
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
        self._ahead.stop()

    def _read_turn(self, turn: Said, images: Images, given: TurnOptions) -> tuple[list[Message], int, dict[str, Any]]:
        """The turn's messages with their facts, its most tool rounds, and the options of its requests."""
        facts, max_rounds, options = _split_options(with_defaults(given, self._options))
        if isinstance(turn, str):
            turn = {"role": "user", "content": turn, "images": images}
        elif images is not None:
            raise InputError("images= goes with a text. A message holds its own pictures, in 'images' or 'content'.")
        said = parse_messages([turn] if isinstance(turn, Mapping) else turn)
        questions = [at for at, message in enumerate(said) if message.role == "user"]
        if not questions and given.get("facts"):
            raise InputError("facts go with a user's message, and this turn has none.")
        # They stay in the history. Taking them out again would change the prefix that the next turn reuses.
        if questions and (text := _facts_as_text(facts() if callable(facts) else facts)):
            said[questions[-1]] = said[questions[-1]].with_preface(text)
        return said, max_rounds, options


@dataclass
class _Reading:
    """Shared by two threads without a lock, which Ctrl-C could leave held."""

    wanted: bool
    is_preparing: bool
    task: WorkAhead | None = None


class ReadAhead:
    """Between the turns of a chat that may trim, the device reads what the next prompt will begin with.

    That only fills the cache, which knows rows by their tokens. So no later change to the history can make it wrong.
    """

    def __init__(self, engine: Engine) -> None:
        self.options: Options | None = None  # the last turn's, as the best guess at the next one's
        self._engine = weakref.ref(engine)  # a model that is dropped during the pause closes at once
        self._reading = _Reading(wanted=False, is_preparing=False)

    def start(self, history: History) -> None:
        self.stop()
        if self.options and self.options.trim and history:
            self._reading = _Reading(wanted=True, is_preparing=True)
            # Rendering here would hold up the reply's end. `Thread.start` waits on a lock, so Ctrl-C can break it.
            _thread.start_new_thread(self._prepare, (self._reading, history.copy(), self.options))

    def stop(self) -> None:
        self._reading.wanted = False
        if task := self._reading.task:
            task.cancel_requested = True

    def _prepare(self, reading: _Reading, history: History, options: Options) -> None:
        sleep(_PAUSE)
        with suppress(AxllmError):  # a closed model or a bad history, which the next turn reports
            if reading.wanted and (engine := self._engine()):
                messages = parse_messages(history)
                if not messages[-1].tool_calls:  # else their results come next
                    reading.task = engine.prepare_ahead([*messages, ANY_QUESTION], options)
                if reading.task and reading.wanted:
                    engine.enqueue([reading.task])
        reading.is_preparing = False


class Turn:
    """One `send`, as its stream drives it. A round is one reply and the calls in it. Without functions there is one.

    It does not refer to the conversation: in a cycle, a dropped conversation would keep its cache rows.
    """

    def __init__(
        self,
        engine: Engine,
        history: History,
        answers: History,
        said: list[Message],
        options: Options,
        toolbox: "Toolbox | None",
        max_rounds: int,
        ahead: ReadAhead,
    ) -> None:
        self.runs_functions = toolbox is not None
        self.has_announced = False  # the next call, which has not run yet
        self._engine, self._history, self._answers, self._ahead = engine, history, answers, ahead
        self._unrecorded = said  # until the first reply ends
        self._options, self._toolbox, self._rounds_left = options, toolbox, max_rounds
        self._replies: list[Reply] = []
        self._calls: deque[tuple[ToolCall, dict[str, Any]]] = deque()  # still to run, with their results' messages
        self._next_request: Request | None = None
        self._function_time = 0.0
        self._needs_separator = False

    def request(self) -> Request:
        """For the history as it stands."""
        return self._engine.prepare_chat(parse_messages([*self._history, *self._unrecorded]), self._options)

    def show(self, chunks: list[Chunk]) -> list[Chunk]:
        """A round's chunks as the turn's: without the round's end, and without the calls that are answered here."""
        if not self.runs_functions:
            return chunks
        shown = []
        for chunk in chunks:
            text, (_, left) = chunk.text, self._split(chunk.tool_calls)
            if text and self._needs_separator:
                text, self._needs_separator = _BETWEEN_ROUNDS + text, False
            shown.append(Chunk(0, text, chunk.reasoning, left, logprobs=chunk.logprobs))
        return [chunk for chunk in shown if chunk != Chunk(0)]

    def record(self, reply: Reply) -> None:
        """Add a round to the history. Each call gets a result at once, so that none lacks one however the turn ends."""
        if self._unrecorded:
            # A picture is kept at the size at which the model saw it.
            self._history += [message.as_dict(Picture.shrunk) for message in self._unrecorded]
            self._unrecorded = []
            self._answers.clear()
        self._replies.append(reply)
        own, left = self._split(reply.tool_calls)
        results = [{"role": "tool", "tool_call_id": x.id, "name": x.name, "content": _UNFINISHED} for x in own]
        if reply.token_ids:  # else it was cancelled before it began
            # Most templates match results to calls by their order, and the caller's results will come last.
            self._answers.append(replace(reply, tool_calls=own + left).message)
            self._history += [self._answers[-1], *results]
        self._calls, self._next_request = deque(zip(own, results, strict=True)), None
        if self._options.must_call_tool:  # that call has been made, and now the model must be free to answer
            budget = self._options.thinking_budget if self._options.enable_thinking else 0
            self._options = replace(self._options, tool_choice="auto", thinking_budget=budget)

    def announce_call(self) -> Chunk | None:
        """The chunk that goes before the round's next call, if one is left."""
        self.has_announced = bool(self._calls)
        return Chunk(0, tool_started=self._calls[0][0]) if self._calls else None

    def run_call(self) -> Chunk:
        """Run the call that was announced. Returns the chunk that goes after it."""
        assert self._toolbox
        (call, message), began = self._take_call(), perf_counter()
        self._record_result(message, self._toolbox.run(call), began)
        return Chunk(0, tool_finished=call)

    async def run_call_async(self) -> Chunk:
        assert self._toolbox
        (call, message), began = self._take_call(), perf_counter()
        self._record_result(message, await self._toolbox.run_async(call), began)
        return Chunk(0, tool_finished=call)

    def after_calls(self, cancel_reason: str | None) -> Request | Reply:
        """The next round's request, or at the end the whole turn's reply."""
        last = self._replies[-1]
        own, left = self._split(last.tool_calls)
        if own and cancel_reason:
            return self._whole_reply(cancel_reason, left)
        if left or not own:
            return self._whole_reply(last.finish_reason, left)
        self._rounds_left -= 1
        self._needs_separator = any(reply.text for reply in self._replies)
        return self._next_request or self.request()

    def end(self) -> None:
        self._ahead.start(self._history)

    def _take_call(self) -> tuple[ToolCall, dict[str, Any]]:
        self.has_announced = False
        return self._calls.popleft()

    def _split(self, calls: list[ToolCall]) -> tuple[list[ToolCall], list[ToolCall]]:
        """The calls that are answered here, and those that are left to the caller."""
        own = [call for call in calls if self._rounds_left and self._toolbox and self._toolbox.answers(call)]
        return own, [call for call in calls if call not in own]

    def _record_result(self, message: dict[str, Any], result: object, began: float) -> None:
        """A result that the model cannot read must not stay in the history, or every later turn would fail on it."""
        from axllm.api.toolbox import as_content

        self._function_time += perf_counter() - began
        try:
            message["content"] = as_content(result)
            self._next_request = self.request()
        except ContextOverflowError as error:
            message["content"] = _UNUSABLE
            error.problem = (
                f"The result of the tool {message['name']} does not fit: with it the prompt has {error.count} tokens, "
                f"but there is room for {error.limit}."
            )
            or_trim = "" if self._options.trim else ", or pass trim=True to drop the oldest turns"
            error.advice = f"Have it return less{or_trim}."
            raise
        except InputError as error:
            message["content"] = _UNUSABLE
            raise InputError(f"The model cannot be given the result of the tool {message['name']}. {error}") from error
        message |= parse_messages([message])[0].as_dict(Picture.shrunk)

    def _whole_reply(self, reason: str, calls: list[ToolCall]) -> Reply:
        replies, last = self._replies, self._replies[-1]
        whole = Choice(
            index=0,
            text=_BETWEEN_ROUNDS.join(reply.text for reply in replies if reply.text),
            reasoning="".join(reply.reasoning for reply in replies),
            tool_calls=calls,
            token_ids=[token for reply in replies for token in reply.token_ids],
            finish_reason=reason,
            logprobs=None if last.logprobs is None else [x for reply in replies for x in reply.logprobs or ()],
            cumulative_logprob=last.cumulative_logprob and sum(reply.cumulative_logprob or 0 for reply in replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
            stop_text=last.stop_text,
        )
        usage = Usage(*map(sum, zip(*(astuple(reply.usage) for reply in replies), strict=True)))
        stats = stats_of_rounds([reply.stats for reply in replies], usage, self._function_time, reason)
        return Reply(**vars(whole), choices=[whole], usage=usage, stats=stats, dropped_messages=last.dropped_messages)


def _split_options(given: Mapping[str, Any]) -> tuple[Any, int, dict[str, Any]]:
    """The two options that only a conversation has, checked, and the others."""
    others = dict(given)
    facts, rounds = others.pop("facts", None), others.pop("max_tool_rounds", None)
    if not callable(facts):
        _facts_as_text(facts)
    return facts, Parameter(int, None).check("max_tool_rounds", _MAX_TOOL_ROUNDS if rounds is None else rounds), others


def _facts_as_text(facts: object) -> str:
    if isinstance(facts, Mapping):
        return "\n".join(f"{name}: {value}" for name, value in facts.items())
    if facts is not None and not isinstance(facts, str):
        raise InputError(f"facts must be text, a dict, or a function that returns one, not {type(facts).__name__}.")
    return facts or ""


def _without_spaces(text: str) -> str:
    return "".join(text.split())
