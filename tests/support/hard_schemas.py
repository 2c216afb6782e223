"""Schemas that are made to be costly: one of each known kind, and seeded random ones."""


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def record(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties)} | more


def text(pattern):
    return {"type": "string", "pattern": pattern}


def optional(count, value=None, **more):
    return {"type": "object", "properties": {f"p{n}": value or {"type": "string"} for n in range(count)}} | more


def chain(count, wrap=lambda link: link, last=None):
    """Each definition wraps a reference to the next."""
    definitions = {f"d{n}": wrap(ref(f"d{n + 1}")) for n in range(count)}
    return record({"x": ref("d0")}) | {"$defs": definitions | {f"d{count}": last or {"type": "null"}}}


def nest(count, wrap, inner):
    for _ in range(count):
        inner = wrap(inner)
    return inner


def _anchors(count):
    definitions = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(count)}
    return record({"x": ref("d0")}) | {"$defs": definitions | {"last": {"$anchor": f"a{count}"}}}


def _doubling(link):
    return record({"a": link | {"type": "object"}, "b": link | {"type": "object"}})


def _of(schema):
    return record({"x": schema})


# Each with words of its refusal
REFUSED = {
    "chain": (chain(3000), "levels deep"),
    "ring": (chain(3000, last=ref("d0")), "levels deep"),
    "chain of arrays": (chain(200, lambda x: nest(8, lambda y: {"items": y}, x)), "levels deep"),
    "chain of anchors": (_anchors(3000), "levels deep"),
    "chain under an id": (_of(chain(3000) | {"$id": "inner"}), "levels deep"),
    "nesting": (nest(200, lambda x: {"items": x}, {}), "nested deeper"),
    "doubling": (chain(40, _doubling, record({})), "20,000 parts"),
    "doubling allOf": (chain(40, lambda x: {"allOf": [x, x]}), "20,000 parts"),
    "product": (_of({"allOf": [{"anyOf": [{"minLength": n} for n in range(20)]}] * 8}), "20,000 parts"),
    "repeated types": (nest(20, lambda x: record({"a": x}, type=["object"] * 3), {}), "20,000 parts"),
    "properties": (optional(10_000), "10,000 'properties'"),
    "required keys": ({"required": [f"p{n}" for n in range(10_000)]}, "10,000 'properties'"),
    "counted properties": (optional(500, minProperties=1, additionalProperties=False), "20,000 parts"),
    "key patterns": ({"patternProperties": {f"^k{n}x": {} for n in range(200)}}, "20,000 parts"),
    "enum": (_of({"enum": list(range(30_000))}), "20,000 parts"),
    "repeats": (_of(text("^(a{1000}){1000}$")), "'pattern' .* more than 2,000 characters"),
    "spaced repeats": (_of(text("(?x)^(a{ 1000 }){ 1000, }$")), "'pattern' .* more than 2,000 characters"),
    "hidden bracket": (_of(text("^(a{1000}[[x])]){1000}$")), "'pattern' .* more than 2,000 characters"),
    "caseless classes": (_of(text("(?i)" + r"[\x00-\x{10ffff}]" * 100)), "20,000 parts"),
    "long constant": (_of({"const": "a" * 100_000}), "constant has more than 2,000"),
    "long string": (_of(text("^a*$") | {"minLength": 10**6}), "'minLength'"),
    "long array": (_of({"type": "array", "minItems": 10**9}), "20,000 parts"),
    "long description": ({"description": "a" * 600_000}, "limit is 500,000"),
}


def random_pattern(choose, depth=3):
    if not depth or choose.random() < 0.2:
        return choose.choice(["a", "ab", ".", r"\w", r"\p{L}", "[^x]", "[a-z]", "中", r"\d", "(", "[", "(?i)", "/"])
    parts = [random_pattern(choose, depth - 1) for _ in range(choose.randint(1, 4))]
    count = choose.choice([2, 7, 40, 1000, 10**9])
    repeat = choose.choice(["", "?", "*", "+", f"{{{count}}}", f"{{0,{count}}}", f"{{1,{count}}}"])
    return f"({choose.choice(['', '|']).join(parts)}){repeat}"


def random_schema(choose):
    """An object, so that it can be a tool's parameters too. Its sizes lie on both sides of the limits."""
    names = [f"d{n}" for n in range(choose.choice([1, 2, 5]))]

    def count():
        return choose.choice([0, 1, 2, 3, 3, 17, 60, 140, 450, 1900])

    def number():
        return choose.choice([count(), count(), count(), 10**9, 2**53 - 1, 999_999_937, -1, 1e-9, 1e300, "1", None])

    def leaf():
        return choose.choice(
            [
                lambda: ref(choose.choice(names)),
                lambda: ref(choose.choice(names)) | {"type": "object"},
                lambda: {"$ref": "#"},
                lambda: text("^" + random_pattern(choose) + choose.choice(["", "$"])),
                lambda: {"type": "string", choose.choice(["minLength", "maxLength"]): number()},
                lambda: {"type": "string", "format": choose.choice(["date-time", "email", "ipv6", "uri"])},
                lambda: {"type": "number", choose.choice(["minimum", "maximum", "multipleOf"]): number()},
                lambda: {"enum": [choose.choice([n, f"v{n}", [n], {"k": n}]) for n in range(count())]},
                lambda: {"const": "é" * count()},
                lambda: choose.choice([{}, {}, True, False, {"type": ["null", "integer"]}, {"type": 5}, []]),
            ]
        )()

    def part(depth):
        if not depth:
            return leaf()
        inner = part(depth - 1)
        few = [inner, *(leaf() for _ in range(choose.randint(0, 2)))]
        small = len(str(inner)) < 200
        return choose.choice(
            [
                lambda: record({"k" * count() + str(n): x for n, x in enumerate(few)}, additionalProperties=False),
                lambda: optional(count() if small else 2, inner),
                lambda: {"type": "array", "items": inner, choose.choice(["minItems", "maxItems"]): number()},
                lambda: {"type": "array", "prefixItems": few},
                lambda: {choose.choice(["anyOf", "anyOf", "oneOf", "allOf"]): few},
                lambda: {"anyOf": [{"items": inner, "maxItems": n} for n in range(count() if small else 2)]},
                lambda: {"type": "object", "patternProperties": {random_pattern(choose, 1): inner}},
                lambda: nest(choose.choice([2, 8]), _of, inner),
            ]
        )()

    if choose.random() < 0.1:
        wrap = choose.choice([_of, _doubling, lambda x: {"anyOf": [x, _of(x)]}, lambda x: {"allOf": [x, x]}])
        return chain(count(), wrap, choose.choice([None, ref("d0")]))
    definitions = {name: part(choose.randint(0, 2)) for name in names}
    return record({"x": part(choose.randint(0, 3))}, **{"$defs": definitions})
