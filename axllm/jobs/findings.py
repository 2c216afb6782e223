"""One line of the doctor's report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from axllm.errors import AxllmError


@dataclass
class Finding:
    check: str
    status: str  # ok, FAILED, note or skipped
    detail: str


def judged(check: str, good: bool, detail: str) -> Finding:
    return Finding(check, "ok" if good else "FAILED", detail)


def agreement(check: str, other: str, score: float, least: float) -> Finding:
    good = score >= least
    how = "agrees with" if good else "differs from"
    return judged(check, good, f"{how} {other} (correlation {score:.4f}; {least} passes)")


def guarded(check: str, run: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """One failure must not hide the other checks."""
    try:
        yield from run()
    except AxllmError as error:
        yield Finding(check, "FAILED", str(error))
    except Exception as error:  # an unknown driver can fail in ways that we did not foresee
        yield Finding(check, "FAILED", f"unexpected {type(error).__name__}: {error}")
