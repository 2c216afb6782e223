"""A model's default can leave one token to choose from, and so undo the sampling that a request asks for."""

from collections.abc import Callable, Mapping
from typing import Any

from axllm.decoding.options import Options

# By option: whether a value leaves one token, or as good as one. Qwen2-VL comes with top_p 0.001 and temperature 0.01.
_IS_GREEDY: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value <= 0.01,
    "top_k": lambda value: value == 1,
    "top_p": lambda value: value <= 0.01,
    "min_p": lambda value: value >= 0.99,
}


def greedy_defaults(given: Mapping[str, Any], options: Options) -> list[str]:
    """The defaults, such as "top_k=1", that make every reply the same although the request asks for variety."""
    named = {name for name in _IS_GREEDY if given.get(name) is not None}
    greedy = [name for name, is_greedy in _IS_GREEDY.items() if is_greedy(getattr(options, name))]
    wants_variety = "temperature" in named or named & options.filters or options.width > 1
    if not wants_variety or options.beam_width or named.intersection(greedy):
        return []
    return [f"{name}={getattr(options, name):g}" for name in greedy]
