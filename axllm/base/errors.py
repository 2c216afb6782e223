"""Every error that axllm raises on purpose."""

import importlib
import shlex
import sys
from types import ModuleType

# Where the module's name does not say it
_PACKAGES = {
    "serve": "starlette uvicorn prometheus_client",
    "vision": "pillow pi-heif",
    "audio": "av python-multipart wyoming",
}


class AxllmError(Exception):
    """The base of all our errors. The message names the cause and the way out."""


class InputError(AxllmError, ValueError):
    """An option, message, prompt or file that the caller gave cannot be used."""


class ContextOverflowError(InputError):
    """The prompt has more tokens than the context holds."""

    tools_take_the_room = False

    def __init__(
        self,
        prompt_tokens: int,
        limit: int,
        *,
        exact: bool = True,
        subject: str = "The prompt",
        problem: str | None = None,
        advice: str = "Shorten the prompt.",
    ) -> None:
        super().__init__(prompt_tokens, limit)  # what pickle makes it from again
        self.prompt_tokens, self.limit, self.advice = prompt_tokens, limit, advice
        self.count = f"{'' if exact else 'at least '}{prompt_tokens}"
        self.problem = problem or f"{subject} has {self.count} tokens, but the context holds {limit}."

    def __str__(self) -> str:
        return f"{self.problem} {self.advice}"


class InvalidReplyError(InputError):
    """The model's reply breaks its `json_schema`, in a way that no grammar could prevent. `text` is what it wrote."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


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
