"""Write, read and enforce tool calls in each family's format."""

import random
from functools import cache

import numpy as np
import pytest

from axllm.base.messages import parse_messages, parse_tools
from axllm.base.options import check_options
from axllm.chat.constraint import Grammars
from axllm.chat.jinja import compile_template
from axllm.chat.reply_formats import GEMMA, LLAMA, MINICPM, QWEN_JSON, QWEN_XML
from axllm.chat.reply_parser import ReplyStream
from axllm.chat.template import ChatTemplate
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary
from tests.support import tiny, user
from tests.support.call_templates import TAGS

FORMATS = {"qwen_json": QWEN_JSON, "qwen_xml": QWEN_XML, "minicpm": MINICPM, "gemma": GEMMA, "llama": LLAMA}
SCHEMA = {
    "type": "object",
    "properties": {
        "room": {"type": "string"},
        "level": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "gain": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "scene": {"$ref": "#/$defs/Scene"},
    },
    "required": ["room"],
    "$defs": {"Scene": {"properties": {"title": {"type": "string"}, "next": {"$ref": "#/$defs/Scene"}}}},
}
TOOLS = parse_tools([{"name": "lamp.set", "parameters": SCHEMA}, {"name": "time"}])
PORCH = ("lamp.set", {"room": "porch"})
each_format = pytest.mark.parametrize("family", FORMATS)
compiled = cache(compile_template)


def vocabulary(family):
    made = tiny.tokenizer()
    made.add_special_tokens(TAGS.get(family, []))
    return made


def chat_template(source):
    return ChatTemplate(Tokenizer(Vocabulary(tiny.tokenizer())), {"default": source}, {"bos_token": ""}, None)


def written(source, calls):
    """The assistant's turn with these calls, as Jinja alone renders it."""
    turn = {"role": "assistant", "tool_calls": [{"name": name, "arguments": given} for name, given in calls]}
    text = compiled(source)(
        messages=[message.as_dict() for message in parse_messages([*user("Hello"), turn])],
        tools=[tool.listing for tool in TOOLS],
        bos_token="",
        strftime_now=str,
    ).partition("Hello")[2]
    for header in ("assistant\n", "<|turn>model\n", "assistant<|end_header_id|>\n\n"):
        text = text.split(header, 1)[-1]
    for end in ("<|im_end|>", "<|eot_id|>", "<|tool_response>", "<turn|>"):
        text = text.rsplit(end, 1)[0]
    return text


def read(reply_format, text, choose=None, tools=TOOLS, cut=False, **how):
    data, choose = text.encode(), choose or random.Random(0)
    cuts = sorted(choose.choices(range(len(data) + 1), k=choose.choice([0, 3, len(data)])))
    stream = ReplyStream([], reply_format, tools, **{"chat": True, "thinking": False, "strip_space": False} | how)
    parts = [stream.push(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    parts.append(stream.push(b"", last=True, cut=cut))
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(x.reasoning for x in parts), "".join(x.text for x in parts), calls


@cache
def tokenizer_and_grammars(family):
    tokenizer = Tokenizer(Vocabulary(vocabulary(family)))
    return tokenizer, Grammars(tokenizer, tokenizer.size, [tokenizer.controls["<|im_end|>"]])


def constraint(family, tools=TOOLS, **given):
    tokenizer, grammars = tokenizer_and_grammars(family)
    options = check_options({"tools": tools, "tool_choice": "required", **given}, {})
    return tokenizer, grammars.compile(options, FORMATS[family], in_thought=False)


def accepts(tokenizer, start, text):
    state = start.fork()
    for token in tokenizer.encode(text + "<|im_end|>"):
        scores = np.zeros(tokenizer.size, np.float32)
        state.mask(scores)
        if scores[token] < 0:
            return False
        state.note(token)
    return True
