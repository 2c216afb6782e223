"""Options and settings are declared once, as fields. The library's checks and the command's flags come from that.

`axllm --help` imports this and the declarations, so they import nothing slow.
"""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from axllm.base.errors import InputError


@dataclass(frozen=True)
class Parameter:
    kind: type  # of its flag's value. A number, a bool or a choice is also checked by it.
    help: str | None  # None: it has no flag
    least: float = 0
    most: float = math.inf
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeats: bool = False  # its flag can be given several times
    other_flags: tuple[str, ...] = ()

    @property
    def is_simple(self) -> bool:
        return self.kind in (bool, int, float) or bool(self.choices)

    def check(self, name: str, value: Any) -> Any:
        """A simple parameter's value, as its own type."""
        if self.choices:
            if not isinstance(value, str) or value not in self.choices:
                raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r:.40}.")
            return value
        if self.kind is bool:
            if not isinstance(value, bool):
                raise _not_a_switch(name, value)
            return value
        whole = self.kind is int
        if whole and isinstance(value, float) and value.is_integer():  # as data frames write a column with gaps
            value = int(value)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and self.least <= value <= self.most and value != math.inf):
            bounds = f"of {self.least:g} or more" if self.most == math.inf else f"from {self.least:g} to {self.most:g}"
            raise InputError(f"{name} must be a {'whole number' if whole else 'number'} {bounds}, not {value!r:.40}.")
        try:
            return self.kind(value)
        except OverflowError as error:
            raise InputError(f"{name} is too large a number.") from error


def read_switch(name: str, value: Any) -> bool:
    """For a Python argument, where None, 0 and 1 will do. A string such as "false" would count as true."""
    if getattr(value, "ndim", 0) or value not in (None, False, True):
        raise _not_a_switch(name, value)
    return bool(value)


def _not_a_switch(name: str, value: Any) -> InputError:
    return InputError(f"{name} must be true or false, not {value!r:.40}.")


def declare(default: Any, kind: type, help: str | None, *limits: float, **flag: Any) -> Any:
    """A dataclass field. `limits` are a number's least and most."""
    metadata = {"parameter": Parameter(kind, help, *limits, **flag)}  # type: ignore[arg-type]
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def parameters_of(declared: type) -> dict[str, Parameter]:
    return {item.name: item.metadata["parameter"] for item in fields(declared)}
