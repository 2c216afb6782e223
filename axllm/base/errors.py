"""Every error that axllm raises on purpose."""

import importlib
import shlex
import sys
from types import ModuleType

_PACKAGES = {"serve": "starlette uvicorn", "vision": "pillow"}  # where the module's name does not say it


class AxllmError(Exception):
    """The base of all our errors. The message names the cause and the way out."""


class InputError(AxllmError, ValueError):
    """An option, message, prompt or file that the caller gave cannot be used."""


class ContextOverflowError(InputError):
    """The prompt has more tokens than the context holds."""

    advice = "Shorten the prompt."

    def __init__(self, prompt_tokens: int, limit: int, *, exact: bool = True) -> None:
        super().__init__(prompt_tokens, limit)
        self.prompt_tokens, self.limit, self._exact = prompt_tokens, limit, exact

    @property
    def _count(self) -> str:
        return f"{'' if self._exact else 'at least '}{self.prompt_tokens}"

    def __str__(self) -> str:
        return f"The prompt has {self._count} tokens, but the context holds {self.limit}. {self.advice}"


class PictureOverflowError(ContextOverflowError):
    """A prompt's pictures do not fit in the context, or in the part of it that the prefill groups reach."""

    advice = "Send fewer pictures, or less text."

    def __init__(self, prompt_tokens: int, limit: int, pictures: int = 0, rows: int = 0, in_prefill: bool = False):
        super().__init__(prompt_tokens, limit)
        self._pictures, self._rows, self._in_prefill = pictures, rows, in_prefill

    def __str__(self) -> str:
        pictures = "1 picture takes" if self._pictures == 1 else f"{self._pictures} pictures take"
        problem = f"the whole prompt {self.prompt_tokens}, but the context holds {self.limit}"
        if self._in_prefill:
            problem = (
                f"the last ends at token {self.prompt_tokens}, "
                f"but this build's prefill groups read pictures only within the first {self.limit}"
            )
        return f"{pictures} {self._rows} tokens and {problem}. {self.advice}"


class TextOverflowError(ContextOverflowError):
    """One of the texts to embed has more tokens than the context holds."""

    def __init__(self, prompt_tokens: int, limit: int, name: str = "The text", *, exact: bool = True) -> None:
        super().__init__(prompt_tokens, limit, exact=exact)
        self._name = name

    def __str__(self) -> str:
        return (
            f"{self._name} has {self._count} tokens, but the context holds {self.limit}. "
            "Split it, or pass --truncate (truncate=True) to cut it."
        )


class ResultOverflowError(ContextOverflowError):
    """What a conversation's function returned does not fit in the context."""

    def __init__(self, cause: ContextOverflowError, tool: str, trims: bool) -> None:
        super().__init__(cause.prompt_tokens, cause.limit, exact=cause._exact)
        self.args = (cause, tool, trims)  # what pickle makes it from again
        self._tool, self._trims = tool, trims

    def __str__(self) -> str:
        return (
            f"The result of the tool {self._tool} does not fit: with it the prompt has {self._count} tokens, "
            f"but there is room for {self.limit}. Have it return less"
            f"{'' if self._trims else ', or pass trim=True to drop the oldest turns'}."
        )


class ToolError(AxllmError):
    """Raise it in a function that a model calls, to tell the model why the call failed."""


class ModelError(AxllmError):
    """The model's files are missing, damaged, or of a kind that we cannot run."""


class DeviceError(AxllmError):
    """The driver is missing, a call to it failed, or the model computed nonsense."""


class DeviceMemoryError(DeviceError):
    """The device lacks `missing` bytes for a model. That is infinite where no free memory would help."""

    def __init__(self, message: str, missing: float = float("inf")) -> None:
        super().__init__(message)
        self.missing = missing


class CacheError(AxllmError):
    """A prompt cache cannot be written, or is damaged or foreign."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Name the packages themselves: we are not on PyPI, so our own name could fetch a stranger's.
        packages = _PACKAGES.get(extra, module.partition(".")[0])
        python = shlex.quote(sys.executable or "python3")
        raise AxllmError(
            f"{purpose} needs the '{extra}' extra ({error}). Install it with: {python} -m pip install {packages}"
        ) from error
