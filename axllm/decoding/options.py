"""A request's options. The library's checks, the command's flags and the server's fields follow this."""

from dataclasses import dataclass
from typing import Any

from axllm.parameters import declare, parameters_of

MAX_CHOICES = 64
_GREEDY_BELOW = 1e-5  # a temperature


@dataclass(frozen=True)
class Options:
    """docs/api.md describes each option."""

    max_tokens: int | None = declare(None, int, "The longest reply.", 1)
    min_tokens: int = declare(0, int, "The shortest reply.")
    temperature: float = declare(1.0, float, "0 is greedy. The default is the model's.", 0, 1e6)
    top_p: float = declare(1.0, float, "Draw from the likeliest tokens that together have this probability.", 0, 1)
    top_k: int = declare(0, int, "Draw from so many likeliest tokens.", -1)
    min_p: float = declare(0.0, float, "Leave out tokens below this share of the best one's probability.", 0, 1)
    seed: int | None = declare(None, int, "Make the reply repeatable.", -(2**63), 2**64 - 1)
    frequency_penalty: float = declare(0.0, float, "For each time that the reply has a token.", -2, 2)
    presence_penalty: float = declare(0.0, float, "For a token that the reply has.", -2, 2)
    repetition_penalty: float = declare(1.0, float, "For a token that the prompt or the reply has.", 1e-3, 1e3)
    penalty_window: int = declare(0, int, "Apply the repetition penalty to so many last tokens only.")
    logit_bias: dict[int, float] = declare({}, str, 'For example {"198": -100}.', metavar="JSON")
    stop: tuple[str, ...] = declare((), str, "End the reply at this text. Can be repeated.", repeats=True)
    ignore_eos: bool = declare(False, bool, "Go on past the end-of-text token.")
    runaway_guard: bool = declare(False, bool, "End a reply that loops (on in chat).")
    logprobs: int | None = declare(None, int, "Report log-probabilities, with N alternatives.", 0, 20, metavar="N")
    n: int = declare(1, int, "How many replies.", 1, MAX_CHOICES, other_flags=("-n",))
    best_of: int | None = declare(None, int, "Sample this many, and keep the n likeliest.", 1, MAX_CHOICES)
    beam_width: int | None = declare(None, int, "Search with this many beams.", 1, MAX_CHOICES)
    length_penalty: float = declare(1.0, float, "For beams.", -10, 10)
    tools: list[dict[str, Any]] | None = declare(
        None, str, "A JSON list of functions, from a file or inline.", metavar="FILE"
    )
    # Once checked, it is 'auto', 'none', 'required', or {'name': ...}.
    tool_choice: Any = declare("auto", str, "Whether to call a tool, or which.", metavar="auto|none|required|NAME")
    parallel_tool_calls: bool = declare(True, bool, "Allow several calls in one reply (on).")
    enable_thinking: bool | None = declare(
        None, bool, "Let a reasoning model think first.", other_flags=("--think/--no-think",)
    )
    thinking_budget: int | None = declare(None, int, "Close a thought after so many tokens.")
    json_schema: dict[str, Any] | None = declare(
        None, str, "Enforce a JSON schema, from a file or inline.", metavar="FILE"
    )
    speculate: bool = declare(True, bool, "Draft from the context where that pays (on).")
    # False is the base model, and None the model's default.
    adapter: str | bool | None = declare(None, str, "A LoRA adapter's name or folder.")
    continue_final_message: bool = declare(False, bool, None)
    trim: bool = declare(False, bool, "Leave out old turns when the context is full (on in chat).")
    cache_salt: str | None = declare(None, str, "Share cached prompts only with requests that give the same text.")

    @property
    def width(self) -> int:
        """How many sequences are generated, of which the best `n` are returned."""
        return self.beam_width or self.best_of or self.n

    @property
    def is_random(self) -> bool:
        """Whether tokens are drawn by chance."""
        return self.temperature >= _GREEDY_BELOW and self.top_k != 1 and not self.beam_width

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def constrained(self) -> bool:
        """Whether a grammar shapes the whole answer."""
        return self.json_schema is not None or self.must_call_tool

    @property
    def has_strict_tools(self) -> bool:
        return self.may_call_tools and any(tool["function"].get("strict") for tool in self.tools or ())


OPTIONS = parameters_of(Options)
OPTION_NAMES = frozenset(OPTIONS)
