"""The built-in chat templates, for models that come without a template.

The wording is what these models were trained on, so it cannot change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from axllm.chat import chatml
from axllm.chat import gemma4 as gemma4_chat
from axllm.chat.chatml import Listing, Turn, to_json

_QWEN_TOOLS = """# Tools

You have access to the following functions:

<tools>
{}
</tools>

If you choose to call a function ONLY reply in the following format with NO suffix:

<tool_call>
<function=example_function_name>
<parameter=example_parameter_1>
value_1
</parameter>
<parameter=example_parameter_2>
This is the value for the second parameter
that can span
multiple lines
</parameter>
</function>
</tool_call>

<IMPORTANT>
Reminder:
- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested within \
<tool_call></tool_call> XML tags
- Required parameters MUST be specified
- You may provide optional reasoning for your function call in natural language BEFORE the function call, but NOT after
- If there is no function call available, answer the question like normal with your current knowledge and do not tell \
the user about function calls
</IMPORTANT>"""

_MINICPM_TOOLS = """# Tools

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{}
</tools>

Tool usage guidelines:
- You may call zero or more functions. If no function calls are needed, just answer normally and do not include any \
<function ... </function>.
- When calling a function, return an XML object within <function ... </function> using:
<function name="function-name"><param name="param-name">param-value</param></function>
- param-value may be multi-line. If it contains <, & or newline characters, wrap it in a CDATA block: \
<param name="param-name"><![CDATA[...multi-line value...]]></param>"""

_MINICPM_TOOLS_GO_HERE = "<tool_def_sep>"  # in a system message
_REPLY_OPENINGS = {True: "<think>\n", False: chatml.think_block(""), None: ""}  # by enable_thinking


def qwen3_5(
    messages: list[Turn],
    tools: list[Listing] | None,
    add_generation_prompt: bool,
    enable_thinking: bool = False,
    **unused: Any,
) -> str:
    trimmed = [message | {"content": message["content"].strip()} for message in messages]
    system, turns = chatml.split_system(chatml.results_as_user_turns(trimmed))
    if tools:
        system = _paragraphs(_QWEN_TOOLS.format(chatml.list_tools(tools)), system or "")
    opening = "" if system is None else chatml.turn("system", system)
    return opening + _turns(turns, _qwen_answer) + _reply_opening(add_generation_prompt, enable_thinking)


def _turns(turns: list[Turn], write_answer: Callable[[Turn, bool], str]) -> str:
    """`write_answer` takes an assistant's turn, and whether it comes after the last question."""
    question, text = chatml.last_question(turns), ""
    for index, turn in enumerate(turns):
        content = write_answer(turn, index > question) if turn["role"] == "assistant" else turn["content"]
        text += chatml.turn(turn["role"], content)
    return text


def _reply_opening(add_generation_prompt: bool, enable_thinking: bool | None) -> str:
    return chatml.OPEN_REPLY + _REPLY_OPENINGS[enable_thinking] if add_generation_prompt else ""


def _qwen_answer(turn: Turn, is_current: bool) -> str:
    reasoning, answer = chatml.split_reasoning(turn)
    calls = "\n".join(_qwen_call(**call["function"]) for call in turn.get("tool_calls", ()))
    thought = chatml.think_block(reasoning.strip()) if is_current else ""
    return thought + _paragraphs(answer, calls)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _qwen_call(name: str, arguments: dict[str, Any]) -> str:
    text = f"<tool_call>\n<function={name}>\n"
    for key, value in arguments.items():
        # Booleans and null are spelled as in Python, unless they are inside a list or an object.
        spelled = to_json(value) if isinstance(value, dict | list) else str(value)
        text += f"<parameter={key}>\n{spelled}\n</parameter>\n"
    return text + "</function>\n</tool_call>"


def minicpm5(
    messages: list[Turn],
    tools: list[Listing] | None,
    add_generation_prompt: bool,
    enable_thinking: bool | None = None,
    **unused: Any,
) -> str:
    turns = chatml.results_as_user_turns(messages)
    if tools:
        system = turns.pop(0)["content"] if turns[0]["role"] == "system" else None
        turns.insert(0, {"role": "system", "content": _minicpm_system(system, tools)})
    return "<s>" + _turns(turns, _minicpm_answer) + _reply_opening(add_generation_prompt, enable_thinking)


def _minicpm_answer(turn: Turn, is_current: bool) -> str:
    reasoning, answer = chatml.split_reasoning(turn)
    calls = "\n".join(_minicpm_call(**call["function"]) for call in turn.get("tool_calls", ()))
    content = answer
    if reasoning and is_current:
        content = chatml.think_block(reasoning.strip("\n")) + answer.lstrip("\n")
    return content + (f"\n{calls}" if answer and calls else calls)


def _minicpm_system(system: str | None, tools: list[Listing]) -> str:
    listing = _MINICPM_TOOLS.format(chatml.list_tools(tools))
    if system is None:
        return listing
    if _MINICPM_TOOLS_GO_HERE in system:
        return system.replace(_MINICPM_TOOLS_GO_HERE, listing)
    return f"{system}\n\n{listing}"


def _minicpm_call(name: str, arguments: dict[str, Any]) -> str:
    text = f'<function name="{name}">'
    for key, value in arguments.items():
        needs_cdata = isinstance(value, str) and any(char in value for char in "<&\n")
        spelled = f"<![CDATA[{value}]]>" if needs_cdata else str(value)  # lists and objects too are as in Python
        text += f'<param name="{key}">{spelled}</param>'
    return text + "</function>"


_HUNYUAN_END_OF_TURN = "<｜hy_place▁holder▁no▁2｜>"
_HUNYUAN_END_OF_SYSTEM = "<｜hy_place▁holder▁no▁3｜>"
_HUNYUAN_END_OF_CHAT = "<｜hy_place▁holder▁no▁8｜>"


def gemma3(messages: list[Turn], add_generation_prompt: bool, **unused: Any) -> str:
    """Gemma has no system role: that text opens the first turn."""
    system, turns = chatml.split_system(messages)
    opening = "" if system is None else f"{system}\n\n"
    text = "<bos>"
    for turn in turns:
        role = "model" if turn["role"] == "assistant" else "user"
        text += f"<start_of_turn>{role}\n{opening}{turn['content'].strip()}<end_of_turn>\n"
        opening = ""
    return text + "<start_of_turn>model\n" if add_generation_prompt else text


def hunyuan(messages: list[Turn], add_generation_prompt: bool, **unused: Any) -> str:
    system, turns = chatml.split_system(messages)
    text = "<｜hy_begin▁of▁sentence｜>"
    if system is not None:
        text += system + _HUNYUAN_END_OF_SYSTEM
    for turn in turns:
        if turn["role"] == "assistant":
            text += f"<｜hy_Assistant｜>{turn['content']}{_HUNYUAN_END_OF_TURN}"
        else:
            text += f"<｜hy_User｜>{turn['content']}"
    return text + ("<｜hy_Assistant｜>" if add_generation_prompt else _HUNYUAN_END_OF_CHAT)


def smolvlm(messages: list[Turn], add_generation_prompt: bool, **unused: Any) -> str:
    text = "<|im_start|>"
    for message in messages:
        space = "" if message["content"].startswith("<image>") else " "
        text += f"{message['role'].capitalize()}:{space}{message['content']}<end_of_utterance>\n"
    return text + "Assistant:" if add_generation_prompt else text


# Each takes the variables of a Jinja chat template. One that names no `tools` gets them inlined, in Qwen's format.
CHAT_FORMATS: dict[str, Callable[..., str]] = {
    "chatml": chatml.render,
    "chatml_thinking": partial(chatml.render, thinks=True),
    "gemma3": gemma3,
    "gemma4": gemma4_chat.render,
    "hunyuan": hunyuan,
    "minicpm5": minicpm5,
    "qwen3_5": qwen3_5,
    "smolvlm": smolvlm,
}
