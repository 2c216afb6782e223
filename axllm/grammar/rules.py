"""Write the grammar of a JSON value, in llguidance's dialect of Lark.

llguidance keeps keys in their declared order, so a model that begins with a later key can never write an earlier,
optional one. Nor does it know `uniqueItems`. So objects with optional keys, multiple choices, and whatever leads to
them are written here. All else is left to llguidance.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from axllm.grammar.limits import SchemaBudget
from axllm.grammar.loosening import for_llguidance
from axllm.grammar.schema import KEYWORDS_OF_TYPE, Merger, Schema, all_parts, parts, refusal, standing_alone, type_names
from axllm.tokenizer.tokenizer import REPLY_TAGS

ANY = "/(?s:.*)/"
# Fixed separators: a small model given free white space can fill its whole reply with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 1_000_000
_DEEPEST = 500  # rules within rules; llguidance compiles them by recursion
_MOST_IN_ANY_ORDER = 64  # keys; a rule's parameter has a bit for each
_RULE = re.compile(r"\brule\d+")
_TAG = re.compile("(" + "|".join(map(re.escape, REPLY_TAGS)) + ")")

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


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(*texts: str) -> str:
    """A terminal for any text that holds none of these."""
    return f"{ANY} & ~({ANY} ({' | '.join(map(quoted, texts))}) {ANY})"


def none_of(terminal: str, texts: Iterable[str]) -> str:
    """The terminal, except for exactly these texts."""
    excluded = " | ".join(map(quoted, texts))
    return f"{terminal} & ~({excluded})" if excluded else terminal


def counts(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    """They are written into the grammar, so they must be nothing but numbers."""
    for keyword in (least, most):
        if type(count := schema.get(keyword, 0)) is not int or count < 0:
            raise refusal(f"'{keyword}' must be a whole number of 0 or more")
    if schema.get(least, 0) > schema.get(most, schema.get(least, 0)):
        raise refusal(f"'{least}' is above '{most}'")
    return schema.get(least, 0), schema.get(most)


class Rules:
    """Each method returns an expression for use in other rules."""

    def __init__(self, controls: Mapping[str, int], reorders_json: bool = False) -> None:
        self._controls, self.reorders_json = controls, reorders_json
        self.merger = Merger()
        self._known: dict[Hashable, str] = {}
        self._bodies: dict[str, str] = {}
        self._depths: dict[str, int] = {}
        self._characters = 0
        self._budget = SchemaBudget()  # some call formats repeat a schema's definitions for each argument

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._bodies.values()])

    def add(self, body: str = "", prefix: str = "rule") -> str:
        """A rule that refers to itself is added empty, and defined later."""
        name = f"{prefix}{len(self._bodies)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str, suffix: str = "") -> None:
        self._characters += len(name) + len(body)
        if self._characters > _MOST_CHARACTERS:
            raise refusal(f"its grammar has more than {_MOST_CHARACTERS:,} characters. Use fewer tools or choices")
        self._depths[name] = 1 + max((self._depths.get(rule, 0) for rule in _RULE.findall(body)), default=0)
        if self._depths[name] > _DEEPEST:
            raise refusal("it has too many properties, or too many levels, for this model's call format")
        self._bodies[name] = f"{name}{suffix}: {body}"

    def once(self, key: Hashable, write: Callable[[], str]) -> str:
        """The same rule for the same key, also while `write` is still writing it."""
        if key not in self._known:
            self._known[key] = self.add()
            self.define(self._known[key], write())
        return self._known[key]

    def either(self, choices: Iterable[str]) -> str:
        if not (body := " | ".join(choices)):
            raise refusal("it allows no value")
        return self.add(body)

    def markup(self, text: str) -> str:
        """Fixed text, in which a tag is its own token if the model has one."""
        pieces: list[str] = []
        plain = ""
        for piece in _TAG.split(text):
            if piece in self._controls:
                pieces += [quoted(plain)] * bool(plain) + [f"<[{self._controls[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(pieces + [quoted(plain)] * bool(plain))

    def text_then(self, terminal: str, end: str) -> str:
        """Free text and the markup that ends it."""
        # The lexer is greedy, so it would take a spelled-out end for more text unless both are one terminal.
        tag = next((tag for tag in _TAG.findall(end) if tag in self._controls), None)
        spelled = end.partition(tag)[0] if tag else end
        text = self.add(f"({terminal}) {quoted(spelled)}" if spelled else terminal, "TEXT")
        if spelled:  # lazy, since llguidance fails if a tag must follow a terminal that it has not yet closed
            self.define(text.lower(), text, "[lazy]")
            text = text.lower()
        return f"{text} {self.markup(end.removeprefix(spelled))}"

    def items(self, schema: Schema, value: Callable[[Any], str], comma: str) -> str:
        """Those that an array's schema allows. `value` writes the rule for one item's schema."""
        least, most = counts(schema, "minItems", "maxItems")
        others = schema.get("items", True)
        if (options := _distinct_options(schema)) and least <= 1 and most is None:
            return self._in_any_order([], [self.add(value({"const": x})) for x in options], "", comma, not least)
        first = (schema.get("prefixItems") or ([] if others is False else [others]))[:most]
        if others is False and least > len(first):
            raise refusal("'minItems' asks for more items than 'items' allows")
        rest = '""'
        if others is not False and most != len(first):
            count = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f"({comma} {value(others)}){{{count}}}"
        for index, item in reversed(list(enumerate(first))):
            may_end = index >= least
            rest = self.either([f"{comma if index else ''} {value(item)} {rest}"] + ['""'] * may_end)
        return rest

    def members(self, members: dict[str, str], required: Sequence[str], other: str, comma: str, any_order: bool) -> str:
        """Each member at most once, the required ones for sure, and any number of `other`, unless that is empty."""
        if not members.keys() >= set(required):
            raise refusal("a 'required' key allows no value")
        members = {key: self.add(member) for key, member in members.items()}
        if any_order and 0 < len(members) <= _MOST_IN_ANY_ORDER:
            needed = [member for key, member in members.items() if key in required]
            optional = [member for member in members.values() if member not in needed]
            return self._in_any_order(needed, optional, other, comma, not needed)
        as_first = f"({other} ({comma} {other})*)?" if other else '""'
        as_later = f"({comma} {other})*" if other else '""'
        for key in reversed(members):
            may_skip = key not in required
            as_first = self.either([f"{members[key]} {as_later}"] + [as_first] * may_skip)
            as_later = self.either([f"{comma} {members[key]} {as_later}"] + [as_later] * may_skip)
        return as_first

    def _in_any_order(
        self, required: list[str], optional: list[str], other: str, comma: str, may_be_empty: bool
    ) -> str:
        """The parameter of the rule `rest` has a bit set for each member that has been written."""
        rest = self.add()
        first = ['""'] if may_be_empty else []
        later = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(required + optional):
            first.append(f"{member} {rest}::{1 << bit:#x}")
            later.append(f"{comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if other:
            first.append(f"{other} {rest}::0x0")
            later.append(f"{comma} {other} {rest}::_")
        self.define(rest, " | ".join(later), "::_")
        return self.either(first)

    def json(self, schema: Schema) -> str:
        """A value as llguidance writes it, with keys in their declared order."""
        self._budget.spend(schema)
        body = f"%json {json.dumps(for_llguidance(schema) | {'x-guidance': _JSON_STYLE})}"
        return self.once(body, lambda: body)


_STRUCTURE = {"type", "properties", "required", "additionalProperties", *KEYWORDS_OF_TYPE["array"]}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # without \u, by which a declared key could be spelled another way
_COMMA = '", "'


def json_value(rules: Rules, schema: Schema, root: Schema) -> str:
    """`schema` is `root`, which is normalised, or a part of it."""
    whole = standing_alone(schema, root)
    if rules.reorders_json and any(map(_takes_any_order, all_parts(whole))):
        return _Writer(rules, root).value(schema)
    return rules.json(whole)


def _takes_any_order(schema: Schema) -> bool:
    return _has_optional_keys(schema) or bool(_distinct_options(schema))


def _distinct_options(schema: Schema) -> list[Any]:
    """The items of a multiple choice, in which each may come once. Empty for any other array."""
    items = schema.get("items")
    if not (schema.get("uniqueItems") and isinstance(items, dict)) or "prefixItems" in schema:
        return []
    options: list[Any] = items.get("enum", [])
    return options if len(options) <= _MOST_IN_ANY_ORDER else []


def _has_optional_keys(schema: Schema) -> bool:
    required = schema.get("required", [])
    return isinstance(required, list) and not set(schema.get("properties", ())) <= set(required)


def member_schemas(schema: Schema) -> Schema:
    """Of each key that an object declares or requires."""
    declared: Schema = schema.get("properties", {})
    others = schema.get("additionalProperties", True)
    return declared | {key: others for key in schema.get("required", []) if key not in declared}


class _Writer:
    """Its terminals end where llguidance's do, since the lexer is greedy and both can be possible at once."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root

    def value(self, schema: Any) -> str:
        def write() -> str:
            return self._rules.either(map(self._choice, self._rules.merger.choices(schema, self._root)))

        return self._rules.once((self, json.dumps(schema)), write)

    def _choice(self, schema: Schema) -> str:
        leads_on = any("$ref" in part or _takes_any_order(part) for part in parts(schema))
        if not (leads_on and schema.keys() <= _STRUCTURE):
            return self._rules.json(standing_alone(schema, self._root))
        writers = {"object": self._object, "array": self._array}
        return self._rules.either(
            writers[name](schema) if name in writers else self._rules.json({"type": name})
            for name in type_names(schema)
        )

    def _object(self, schema: Schema) -> str:
        declared, others = member_schemas(schema), schema.get("additionalProperties", True)
        members = {key: f'{quoted(quoted(key))} ": " {self.value(x)}' for key, x in declared.items() if x is not False}
        other = ""
        if others is not False:
            key = self._rules.add(none_of(_KEY, map(quoted, declared)), "KEY")
            other = f'{key} ": " {self.value(others)}'
        # With only required keys nothing can be lost, and a fixed order spares the model a pass for each.
        required, any_order = schema.get("required", []), _has_optional_keys(schema)
        return f'"{{" {self._rules.members(members, required, other, _COMMA, any_order)} "}}"'

    def _array(self, schema: Schema) -> str:
        return f'"[" {self._rules.items(schema, self.value, _COMMA)} "]"'
