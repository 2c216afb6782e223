"""The grammar of a reply with strict tools: the model writes what it likes, but a call that it begins is valid."""

from collections.abc import Collection

from axllm.text.grammar_rules import ANY, Rules, quoted, without
from axllm.text.reply_formats import ReplyFormat


def optional_thought(rules: Rules, reply_format: ReplyFormat, in_thought: bool) -> str:
    """A thought has to end, since a call in one that does not would count, and is not enforced."""
    end = reply_format.end_think
    rest = rules.text_then(without(end), end)
    return rest if in_thought else f"({rules.markup(reply_format.think)} {rest})?"


def text_and_calls(rules: Rules, reply_format: ReplyFormat, calls: str, names: Collection[str], thinks: bool) -> str:
    """`calls` is the grammar of a run of calls, and `names` are those of the tools.

    A model that `thinks` has a token to open a thought with, and may not spell it out in the text.
    """
    if not reply_format.tagged:
        return _text_or_calls(rules, calls, names)
    # The lexer is greedy. If each "<" starts a new terminal, it cannot take the start of a spelled-out tag for text.
    plain = rules.add("/[^<]+/", "TEXT")
    tags = [reply_format.opening, reply_format.think] if thinks else [reply_format.opening]
    from_bracket = rules.add(f"/<[^<]*/ & ~(({' | '.join(map(quoted, tags))}) {ANY})", "TEXT")
    text = f"{plain}? {from_bracket}*"
    return f"{text} ({calls} {text})*"


def _text_or_calls(rules: Rules, calls: str, names: Collection[str]) -> str:
    """Without tags, a call is JSON at the start of the answer that names a tool."""
    any_name = " | ".join(quoted(quoted(name)) for name in names)
    like_a_call = rf'/\s*\{{/ {ANY} /"name"\s*:\s*/ ({any_name}) {ANY}'
    text = rules.add(f"/(?s:.+)/ & ~({like_a_call})", "TEXT")
    return f"({text} | {calls})?"
