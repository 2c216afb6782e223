"""How each family writes its tool calls and its thoughts."""

from collections.abc import Callable
from dataclasses import dataclass

from axllm.chat import call_grammars, call_readers
from axllm.grammar.rules import Rules
from axllm.grammar.schema import Schema
from axllm.tokenizer.tokenizer import END_THINK, END_TOOL_CALL, GEMMA_CALL, GEMMA_END_CALL, THINK, TOOL_CALL


@dataclass(frozen=True)
class ReplyFormat:
    name: str
    opening: str
    closing: str
    read: Callable[[str], call_readers.Call]
    grammar: Callable[[Rules, str, Schema], str]
    head: tuple[str, str]  # what the grammar writes before a tool's name, and after it
    between_calls: str = "\n"
    tagged: bool = True  # else a call is plain JSON, and counts only at the start of the answer
    is_json: bool = False  # then the JSON alone is a call too, at the start of the answer
    inner_tags: tuple[str, str] | None = None  # which still mark a call if the model leaves out the outer ones
    think: str = THINK
    end_think: str = END_THINK
    after_thought: str = "\n\n"
    # The model's template decides these two.
    parallel: bool = True  # whether a turn can hold several calls
    leading_space: bool = False  # the model writes a space after "Assistant:" or the like, before its answer


# <tool_call>\n{"name": "f", "arguments": {"key": "text"}}\n</tool_call>
QWEN_JSON = ReplyFormat(
    "Qwen's JSON",
    TOOL_CALL,
    END_TOOL_CALL,
    call_readers.read_qwen_json,
    call_grammars.qwen_json_call,
    (TOOL_CALL + '\n{"name": "', '", "arguments": '),
    is_json=True,
)
# <tool_call>\n<function=f>\n<parameter=key>\ntext\n</parameter>\n</function>\n</tool_call>
QWEN_XML = ReplyFormat(
    "Qwen3.5's XML",
    TOOL_CALL,
    END_TOOL_CALL,
    call_readers.read_qwen_xml,
    call_grammars.qwen_xml_call,
    (TOOL_CALL + "\n<function=", ">\n"),
    inner_tags=("<function=", "</function>"),
)
# <function name="f"><param name="key">text</param></function>
MINICPM = ReplyFormat(
    "MiniCPM5's XML",
    '<function name="',
    "</function>",
    call_readers.read_minicpm,
    call_grammars.minicpm_call,
    ('<function name="', '">'),
)
# <|tool_call>call:f{key:<|"|>text<|"|>}<tool_call|>
GEMMA = ReplyFormat(
    "Gemma 4's",
    GEMMA_CALL,
    GEMMA_END_CALL,
    call_readers.read_gemma,
    call_grammars.gemma_call,
    (GEMMA_CALL + "call:", "{"),
    between_calls="",
    think="<|channel>thought",
    end_think="<channel|>",
    after_thought="",
)
# {"name": "f", "parameters": {"key": "text"}}
LLAMA = ReplyFormat(
    "Llama 3's",
    "{",
    "}",
    call_readers.read_llama,
    call_grammars.llama_call,
    ('{"name": "', '", "parameters": '),
    tagged=False,
    is_json=True,
)

REPLY_FORMATS = (QWEN_JSON, QWEN_XML, MINICPM, GEMMA, LLAMA)
