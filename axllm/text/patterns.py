"""A schema's regular expressions: those that a `format` stands for, and the measuring of a `pattern`.

A pattern is read without compiling it. Python's own parser does not know Rust's dialect.
"""

import math
import re

# A class that is never closed takes the rest, so that no text is scanned twice.
_PIECE = re.compile(r"\\[pPxuU]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*\]?|\{[\d\s,]+\}|.", re.DOTALL)
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_HAS_COMMENTS = re.compile(r"\(\?[a-zA-Z]*x[^#]*#")
_NESTED_CLASS = re.compile(r"\[(\^?\]|(\\.|[^\\])*\[)", re.DOTALL)
_COUNT = re.compile(r"\{\s*(\d+)")
_UNICODE_CLASS = re.compile(r"\\[pP]")
_UNICODE_CLASS_COST, _CASELESS_CLASS_COST = 40, 500  # in plain characters; each walks Unicode's tables

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HEX = "[0-9a-fA-F]{1,4}"


def _ipv6_groups(most: int) -> str:
    return f"({_HEX}(:{_HEX}){{0,{most - 1}}})?" if most else ""


# For the strings of a call that is not JSON. In JSON, llguidance has its own.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-Z_a-z~]+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_HEX}(:{_HEX}){{7}}", *(f"{_ipv6_groups(n)}::{_ipv6_groups(7 - n)}" for n in range(8))]),
}


def pieces(pattern: str) -> list[str]:
    """Escapes, classes, counts, and single characters."""
    return _PIECE.findall(pattern)


def cost(pattern: str) -> int:
    """About how long it takes to compile, where a plain character is 1."""
    classes = len(_UNICODE_CLASS.findall(pattern))
    caseless = classes + pattern.count("[") if _IGNORES_CASE.search(pattern) else 0
    return 1 + len(pattern) + classes * _UNICODE_CLASS_COST + caseless * _CASELESS_CLASS_COST


def longest_run(pattern: str) -> float:
    """About the most characters that it can demand: its longest branch, with each repeat at its least."""
    if _HAS_COMMENTS.search(pattern) or any(map(_NESTED_CLASS.match, pieces(pattern))):
        # A comment or a class in a class can hide a bracket from us, so take every repeat to hold all the others.
        return len(pattern) * math.prod(max(float(count), 1) for count in _COUNT.findall(pattern))
    groups: list[list[list[float]]] = [[[]]]  # those that are open, each as branches, each as its pieces' lengths
    for piece in pieces(pattern):
        branch = groups[-1][-1]
        if piece == "(":
            groups.append([[]])
        elif piece == ")" and len(groups) > 1:
            length = max(map(sum, groups.pop()))
            groups[-1][-1].append(length)
        elif piece == "|":
            groups[-1].append([])
        elif branch and (count := _COUNT.match(piece)):
            branch[-1] = max(branch[-1], 1) * max(float(count[1]), 1)
        elif piece not in "^$*+?:":
            branch.append(1)
    return max(map(sum, groups[0]))
