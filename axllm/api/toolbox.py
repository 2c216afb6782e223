"""Runs the functions that a model calls, and turns what they return into a message's content."""

import inspect
import json
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from axllm.base.errors import InputError, ToolError
from axllm.base.messages import ToolCall
from axllm.base.pictures import open_picture
from axllm.base.tools import FunctionTool

log = logging.getLogger(__name__)


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., object]]) -> None:
        self._functions = {tool.name: tool for tool in map(FunctionTool, functions)}
        self.errors: list[tuple[ToolCall, Exception]] = []

    def answers(self, call: ToolCall) -> bool:
        """False for a tool that was given as a dict, which only the caller can run."""
        return call.name in self._functions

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
        return value.shape[2:] == (3,) and value.dtype.type is np.uint8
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
