"""A model's facts as text, for `inspect` and `bench`."""

from typing import Any


def describe_groups(tables: list[dict[str, Any]]) -> str:
    lines = []
    for table in tables:
        histories: dict[int, list[int]] = {}  # by the chunk's size
        for group in table["prefill"]:
            histories.setdefault(group["chunk"], []).append(group["history"])
        parts = [f"decode on {describe_value(table['decode'])}"]
        parts += [f"{rows} rows on {describe_value(sizes)}" for rows, sizes in histories.items()]
        if table["sliding_window"]:
            parts.append(f"window {table['sliding_window']}")
        lines.append(f"{len(table['layers'])} layers: {'; '.join(parts)}")
    return "\n".join(lines)


def describe_value(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key.replace('_', ' ')}: {describe_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        if len(value) > 3 and isinstance(value[0], str):
            return f"{value[0]} … {value[-1]}"
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
