"""A turn in which the model calls functions: several replies, read as one stream."""

import inspect
import json
import logging
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from time import perf_counter
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from axllm.api.stream import Stream
from axllm.base.errors import ContextOverflowError, InputError, ResultOverflowError, ToolError
from axllm.base.messages import ToolCall, parse_messages, parse_tools
from axllm.base.options import check_options
from axllm.base.pictures import Picture, open_picture
from axllm.base.results import Choice, Chunk, Reply
from axllm.base.stats import Stats, Usage, ratio
from axllm.base.tools import FunctionTool

log = logging.getLogger(__name__)


class Toolbox:
    def __init__(self, tools: Sequence[Any]) -> None:
        self.descriptions = parse_tools(tools)
        self._names = [tool.name for tool in self.descriptions]
        self._functions = {tool.name: tool for tool in map(FunctionTool, filter(callable, tools))}
        self.errors: list[tuple[ToolCall, Exception]] = []

    def answers(self, call: ToolCall) -> bool:
        """False for a tool that was given as a dict, which only the caller can run."""
        return call.name in self._functions or call.name not in self._names

    def run(self, call: ToolCall) -> Any:
        """What the function returns, or else what the model is told of its failure."""
        try:
            result = self._call(call)
            return _wait_for(result) if inspect.isawaitable(result) else result
        except Exception as error:
            return self._failure(call, error)

    async def run_async(self, call: ToolCall) -> Any:
        """An async function runs on the caller's event loop, and any other in a thread."""
        import asyncio

        try:
            result = await asyncio.to_thread(self._call, call)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return self._failure(call, error)

    def _call(self, call: ToolCall) -> Any:
        if call.name not in self._functions:
            raise ToolError(f"There is no tool {call.name}. There are: {', '.join(self._names)}.")
        return self._functions[call.name].bind(call.arguments)()

    def _failure(self, call: ToolCall, error: Exception) -> str:
        """Any error but a ToolError may hold a password or a path, and the model may say aloud what it reads."""
        self.errors.append((call, error))
        if isinstance(error, ToolError):
            return f"Error: {error}"
        log.error("The tool %s failed.", call.name, exc_info=error)
        return "Error: The call failed."


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    import asyncio

    async def wait() -> Any:
        return await awaitable

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook; one thread cannot run two loops
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, wait()).result()
    return asyncio.run(wait())


def as_content(result: Any) -> str | list[dict[str, Any]]:
    """A function's result as text, or as parts if it is a picture or a list with pictures."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_picture, items)):
        return [_picture_part(x) if _is_picture(x) else {"type": "text", "text": _as_text(x)} for x in items]
    return "Done." if result is None else _as_text(result)


def _is_picture(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.shape[2:] == (3,)
    pillow = sys.modules.get("PIL.Image")  # whoever has made an image has imported it
    return isinstance(value, bytes | bytearray | memoryview) or (pillow is not None and isinstance(value, pillow.Image))


def _picture_part(source: Any) -> dict[str, Any]:
    return {"type": "image", "image": open_picture(source, name="it as a picture")}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(to_jsonable_python(value, fallback=_numpy_as_json), ensure_ascii=False)
    except Exception as error:  # a serializer or a generator of the program's own can raise anything
        raise InputError(f"It is not text, a picture or JSON: {error}.") from error


def _numpy_as_json(value: Any) -> Any:
    if _is_picture(value):
        raise TypeError("a picture must be returned alone, or in a list with texts")
    if not hasattr(value, "tolist"):
        raise TypeError(f"the type {type(value).__name__} has no JSON form")
    return value.tolist()


_UNFINISHED = "Error: The turn was interrupted before this call finished."
_UNUSABLE = "The call was made, but its result cannot be shown."
_BETWEEN_ROUNDS = "\n"
_SUMMED = (
    *("queue_time", "device_time", "host_time", "encoder_time", "prefill_passes", "decode_passes"),
    *("drafted_tokens", "accepted_tokens", "cached_in_context", "cached_in_memory", "cached_on_disk"),
)


class ToolStream(Stream):
    """A round is one reply and the calls in it. The functions run in the reader's thread, as it reads on."""

    def __init__(
        self,
        start: Callable[[dict[str, Any]], Stream],
        record: Callable[[Reply, list[dict[str, Any]]], None],
        options: dict[str, Any],
        max_rounds: int,
    ) -> None:
        """`start` answers the history as it stands, and `record` adds a round's messages to it."""
        self._toolbox = Toolbox(options["tools"])
        self.tool_errors = self._toolbox.errors
        options = options | {"tools": self._toolbox.descriptions}  # describe the functions once, not in every round
        self._round = start(options)
        self._next_round: Stream | None = None  # made as soon as there is a result, and started by its first read
        super().__init__(self._round._engine)
        self._start, self._record, self._rounds_left = start, record, max_rounds
        self._cancelled = False
        self._later_options = _after_first_round(options)
        self._function_time = 0.0
        self._cancel_event: threading.Event | None = options.get("cancel")
        self._replies: list[Reply] = []  # of the rounds that are in the history
        self._text: list[str] = []
        self._needs_separator = False

    def cancel(self) -> None:
        self._cancelled = True
        self._round.cancel()

    def __next__(self) -> Chunk:
        with self._reading:
            try:
                chunk = self._next_chunk()
            except BaseException:
                self.cancel()
                self._ended = True
                raise
        if chunk is None:
            raise StopIteration
        return chunk

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while not self._ended:
                async for chunk in self._round:
                    if shown := self._show(chunk):
                        yield shown
                for call, message in self._record_round():
                    if not self._stopping:
                        began = perf_counter()
                        self._record_result(message, await self._toolbox.run_async(call), began)
                if last := self._go_on():
                    yield last
        except Exception:
            self._ended = True
            raise
        finally:
            self.cancel()

    @property
    def _stopping(self) -> bool:
        return self._cancelled or (self._cancel_event is not None and self._cancel_event.is_set())

    def _read_to_end(self) -> None:
        for _ in self:
            pass
        self._round.close()  # if the turn has failed, the round may still be running

    def _next_chunk(self) -> Chunk | None:
        while not self._ended:
            for chunk in self._round:
                if shown := self._show(chunk):
                    return shown
            for call, message in self._record_round():
                if not self._stopping:
                    began = perf_counter()
                    self._record_result(message, self._toolbox.run(call), began)
            if last := self._go_on():
                return last
        return None

    def _split(self, calls: list[ToolCall]) -> tuple[list[ToolCall], list[ToolCall]]:
        """The calls that are answered here, and those that are left to the caller."""
        own = [call for call in calls if self._rounds_left and self._toolbox.answers(call)]
        return own, [call for call in calls if call not in own]

    def _show(self, chunk: Chunk) -> Chunk | None:
        """A round's chunk as the turn's, which goes on after the round's end."""
        text, (_, left) = chunk.text, self._split(chunk.tool_calls)
        if text and self._needs_separator:
            text, self._needs_separator = _BETWEEN_ROUNDS + text, False
        self._text.append(text)
        shown = Chunk(0, text, chunk.reasoning, left, logprobs=chunk.logprobs)
        return None if shown == Chunk(0) else shown

    def _record_round(self) -> list[tuple[ToolCall, dict[str, Any]]]:
        """Returns the calls to run, each with the message for its result.

        Those messages are in the history already, so however the turn ends, no call there lacks its result.
        """
        reply = self._round.reply
        if reply is None or any(reply is known for known in self._replies):  # closed meanwhile
            return []
        self._replies.append(reply)
        own, left = self._split(reply.tool_calls)
        results = [{"role": "tool", "tool_call_id": x.id, "name": x.name, "content": _UNFINISHED} for x in own]
        # Most templates match results to calls by their order, and the caller's results will come last.
        self._record(reply, [replace(reply, tool_calls=own + left).message, *results])
        return list(zip(own, results, strict=True))

    def _record_result(self, message: dict[str, Any], result: Any, began: float) -> None:
        """A result that the model cannot read must not stay in the history, or every later turn would fail on it."""
        self._function_time += perf_counter() - began
        try:
            message["content"] = as_content(result)
            self._next_round = self._start(self._later_options)
        except ContextOverflowError as error:
            message["content"] = _UNUSABLE
            trims = bool(self._later_options.get("trim"))
            raise ResultOverflowError(error, message["name"], trims) from error
        except InputError as error:
            message["content"] = _UNUSABLE
            raise InputError(f"The model cannot be given the result of the tool {message['name']}. {error}") from error
        message |= parse_messages([message])[0].as_dict(Picture.shrunk)

    def _go_on(self) -> Chunk | None:
        """Start the next round, or end the turn and return its last chunk."""
        reply = self._round.reply
        if self._ended or reply is None:
            self._ended = True
            return None
        own, left = self._split(reply.tool_calls)
        if own and self._stopping:
            return self._end("cancelled", left)
        if left or not own:
            return self._end(reply.finish_reason, left)
        self._rounds_left -= 1
        self._needs_separator = any(self._text)
        self._round, self._next_round = self._next_round or self._start(self._later_options), None
        if self._cancelled:  # by another thread, while the round was being made
            self._round.cancel()
        return None

    def _end(self, reason: str, calls: list[ToolCall]) -> Chunk:
        replies, last = self._replies, self._replies[-1]
        whole = Choice(
            index=0,
            text="".join(self._text),
            reasoning="".join(reply.reasoning for reply in replies),
            tool_calls=calls,
            token_ids=[token for reply in replies for token in reply.token_ids],
            finish_reason=reason,
            logprobs=None if last.logprobs is None else [x for reply in replies for x in reply.logprobs or ()],
            cumulative_logprob=last.cumulative_logprob and sum(reply.cumulative_logprob or 0 for reply in replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
        )
        usage = Usage(*map(sum, zip(*(astuple(reply.usage) for reply in replies), strict=True)))
        stats = replace(_stats_of_turn(replies, self._function_time), finish_reason=reason)
        dropped = last.dropped_messages
        self.reply = Reply(**vars(whole), choices=[whole], usage=usage, stats=stats, dropped_messages=dropped)
        self._ended = True
        return Chunk(0, finish_reason=reason, usage=usage, stats=stats)


def _stats_of_turn(replies: list[Reply], function_time: float) -> Stats:
    """Times and counts add up. The functions' time is a part of the total, and not of the model's own speeds."""
    rounds = [reply.stats for reply in replies]
    sums: dict[str, Any] = {name: sum(getattr(x, name) for x in rounds) for name in _SUMMED}
    total_time = sum(x.total_time for x in rounds) + function_time
    prefill_time = sum(x.time_to_first_token for x in rounds)
    prefilled = sum(x.prefill_tokens_per_second * x.time_to_first_token for x in rounds)
    decode_time = sum(x.total_time - x.time_to_first_token for x in rounds)
    decoded = [x.decode_tokens_per_second * (x.total_time - x.time_to_first_token) for x in rounds]
    passes = sum(ratio(tokens, x.tokens_per_pass) for tokens, x in zip(decoded, rounds, strict=True))
    return replace(
        rounds[0],  # for its time to the first token
        **sums,
        total_time=total_time,
        tokens_per_second=ratio(sum(reply.usage.completion_tokens for reply in replies), total_time),
        prefill_tokens_per_second=ratio(prefilled, prefill_time),
        decode_tokens_per_second=ratio(sum(decoded), decode_time),
        time_per_output_token=ratio(decode_time, sum(decoded)),
        tokens_per_pass=ratio(sum(decoded), passes),
    )


def _after_first_round(options: dict[str, Any]) -> dict[str, Any]:
    """A call that was required has been made by then, and the model must be free to answer."""
    checked = check_options({key: x for key, x in options.items() if key not in ("progress", "cancel")}, {})
    if checked.n > 1:
        raise InputError("A conversation runs the functions of one reply, so n must be 1.")
    if not checked.must_call_tool:
        return options
    return options | {"tool_choice": "auto", "enable_thinking": checked.enable_thinking}
