"""Chats that reach every part of a template, and the real templates that they are compared with."""

from tests.support import user

# By tokenizer_type: the template under AXLLM_SAMPLES, and the bos_token that it needs.
TEMPLATES = {
    "Qwen3_5": ("qwen3.5/qwen3_5_nothink.jinja", ""),
    "MiniCPM5": ("minicpm5/chat_template.jinja", "<s>"),
    "Gemma4": ("gemma4/gemma4_v5.jinja", "<bos>"),
}

_STEP = {"type": "object", "properties": {"at": {"type": "number"}}, "required": ["at"], "minProperties": 1}
_PROPERTIES = {
    "room": {"type": "string", "description": "房间 <name>", "enum": ["hall", "客厅"]},
    "On": {"type": "boolean", "nullable": True},
    "steps": {"type": "array", "items": _STEP},
    "first": _STEP,
    "extra": {"type": "object", "additionalProperties": False},
    "note": {"type": ["string", "null"]},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["room"]}
TOOLS = [
    {"type": "function", "function": {"name": "light", "description": "Switch it.", "parameters": _PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]


def call(name, arguments):
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(name, content):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": content}


_SYSTEM = {"role": "system", "content": " Be brief.\n"}
_ARGUMENTS = {"room": "客厅", "On": True, "steps": [{"at": 0.5, "B": None}, "x"], "note": "a < b\n& c", "extra": None}
_CALLING = [
    *user("Light?"),
    assistant("", reasoning_content="Two things.", tool_calls=[call("light", _ARGUMENTS), call("time", {})]),
    result("light", '{"on": true}'),
    result("time", " 12:00\n"),
]
_TALKING = [_SYSTEM, *user(" नमस्ते 1234567\n"), assistant("\nHello. ", reasoning_content="Greet."), *user("And?")]

# By name: messages, tools and enable_thinking.
CHATS = {
    "plain": (user("你好"), None, None),
    "thinking": (user("你好"), None, True),
    "not thinking": (_TALKING, None, False),
    "earlier thoughts": (_TALKING, None, True),
    "tools and a system prompt": ([_SYSTEM, *user("Light?")], TOOLS, True),
    "tools alone": (user("Time?"), TOOLS[1:], None),
    "results": (_CALLING, None, False),
    "results, thinking": (_CALLING, None, True),
    "calls without results": (_CALLING[:2], None, None),
    "a second call": (
        [*_CALLING, assistant("Again.", tool_calls=[call("time", {})]), result("time", "12:01")],
        None,
        None,
    ),
    "the next question": ([*_CALLING, assistant("Done.", reasoning_content="Good."), *user("Thanks")], None, True),
    "a result without an id": (
        [
            *user("Time?"),
            assistant("", tool_calls=[{"type": "function", "function": {"name": "time", "arguments": {}}}]),
            {"role": "tool", "content": "12:00"},
        ],
        None,
        None,
    ),
}


def through_transformers(tokenizer, template, chat, **more):
    messages, tools, thinking = chat
    switch = {} if thinking is None else {"enable_thinking": thinking}
    return tokenizer.apply_chat_template(
        messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False, **switch, **more
    )
