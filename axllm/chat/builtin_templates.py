"""The built-in chat templates, for models that come without a template.

The wording is what these models were trained on, so it cannot change.
"""

import re
from collections.abc import Callable
from typing import Any

from axllm.base.errors import InputError
from axllm.chat import gemma4
from axllm.chat.turns import Listing, Turn, list_tools, results_as_user_turns, split_reasoning, to_json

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
_REPLY_OPENINGS = {True: "<think>\n", False: "<think>\n\n</think>\n\n", None: ""}  # by enable_thinking


def plain_chatml(messages: list[Turn], add_generation_prompt: bool, bos_token: str = "", **unused: Any) -> str:
    return bos_token + _turns(messages, lambda turn, _: turn["content"]) + _reply_opening(add_generation_prompt, None)


def qwen3(
    messages: list[Turn], add_generation_prompt: bool, bos_token: str = "", enable_thinking: bool = True, **unused: Any
) -> str:
    def write_answer(turn: Turn, is_current: bool) -> str:
        reasoning, answer = split_reasoning(turn)
        if is_current and (reasoning or turn is messages[-1]):
            return _think_block(reasoning.strip("\n")) + answer.lstrip("\n")
        return answer

    opening = _reply_opening(add_generation_prompt, None if enable_thinking else False)
    return bos_token + _turns(messages, write_answer) + opening


def qwen3_5(
    messages: list[Turn],
    tools: list[Listing] | None,
    add_generation_prompt: bool,
    enable_thinking: bool = False,
    **unused: Any,
) -> str:
    trimmed = [message | {"content": message["content"].strip()} for message in messages]
    system, turns = _split_system(results_as_user_turns(trimmed))
    if tools:
        system = _paragraphs(_QWEN_TOOLS.format(list_tools(tools)), system or "")
    if system is not None:
        turns.insert(0, {"role": "system", "content": system})
    return _turns(turns, _qwen_answer) + _reply_opening(add_generation_prompt, enable_thinking)


def _turns(turns: list[Turn], write_answer: Callable[[Turn, bool], str]) -> str:
    """In ChatML. `write_answer` takes an assistant's turn, and whether it comes after the last question."""
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user" and not turn.get("from_tool")]
    question, text = max(questions, default=len(turns)), ""
    for index, turn in enumerate(turns):
        content = write_answer(turn, index > question) if turn["role"] == "assistant" else turn["content"]
        text += f"<|im_start|>{turn['role']}\n{content}<|im_end|>\n"
    return text


def _reply_opening(add_generation_prompt: bool, enable_thinking: bool | None) -> str:
    return f"<|im_start|>assistant\n{_REPLY_OPENINGS[enable_thinking]}" if add_generation_prompt else ""


def _think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def _split_system(messages: list[Turn]) -> tuple[str | None, list[Turn]]:
    if any(message["role"] == "system" for message in messages[1:]):
        raise InputError("This model takes one system message, at the start of the chat.")
    if messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:]
    return None, messages


def _qwen_answer(turn: Turn, is_current: bool) -> str:
    reasoning, answer = split_reasoning(turn)
    calls = "\n".join(_qwen_call(**call["function"]) for call in turn.get("tool_calls", ()))
    thought = _think_block(reasoning.strip()) if is_current else ""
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
    turns = results_as_user_turns(messages)
    if tools:
        system = turns.pop(0)["content"] if turns[0]["role"] == "system" else None
        turns.insert(0, {"role": "system", "content": _minicpm_system(system, tools)})
    return "<s>" + _turns(turns, _minicpm_answer) + _reply_opening(add_generation_prompt, enable_thinking)


def _minicpm_answer(turn: Turn, is_current: bool) -> str:
    reasoning, answer = split_reasoning(turn)
    calls = "\n".join(_minicpm_call(**call["function"]) for call in turn.get("tool_calls", ()))
    content = _think_block(reasoning.strip("\n")) + answer.lstrip("\n") if reasoning and is_current else answer
    return content + (f"\n{calls}" if answer and calls else calls)


def _minicpm_system(system: str | None, tools: list[Listing]) -> str:
    listing = _MINICPM_TOOLS.format(list_tools(tools))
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
    system, turns = _split_system(messages)
    opening = "" if system is None else f"{system}\n\n"
    text = "<bos>"
    for turn in turns:
        role = "model" if turn["role"] == "assistant" else "user"
        text += f"<start_of_turn>{role}\n{opening}{turn['content'].strip()}<end_of_turn>\n"
        opening = ""
    return text + "<start_of_turn>model\n" if add_generation_prompt else text


def hunyuan(messages: list[Turn], add_generation_prompt: bool, **unused: Any) -> str:
    system, turns = _split_system(messages)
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


_SMOLLM3_NAME = "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
_SMOLLM3_THINKS = f"""{_SMOLLM3_NAME} Your role as an assistant involves thoroughly exploring questions through a \
systematic thinking process before providing the final precise and accurate solutions. This requires engaging in a \
comprehensive cycle of analysis, summarizing, exploration, reassessment, reflection, backtracking, and iteration to \
develop well-considered thinking process. Please structure your response into two main sections: Thought and Solution \
using the specified format: <think> Thought section </think> Solution section. In the Thought section, detail your \
reasoning process in steps. Each step should include detailed considerations such as analysing questions, summarizing \
relevant findings, brainstorming new ideas, verifying the accuracy of the current steps, refining any errors, and \
revisiting previous steps. In the Solution section, based on various attempts, explorations, and reflections from the \
Thought section, systematically present the final solution that you deem correct. The Solution section should be \
logical, accurate, and concise and detail necessary steps needed to reach the conclusion."""

_SMOLLM3_SYSTEM = """## Metadata

Knowledge Cutoff Date: June 2025
Today Date: {date}
Reasoning Mode: {mode}

## Custom Instructions

{instructions}

"""

_SMOLLM3_TOOLS = """### Tools

You may call one or more functions to assist with the user query.
You are provided with function signatures within <tools></tools> XML tags:

<tools>
{}
</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>

<|im_end|>
"""


def smollm3(
    messages: list[Turn],
    tools: list[Listing] | None,
    add_generation_prompt: bool,
    strftime_now: Callable[[str], str],
    enable_thinking: bool = True,
    **unused: Any,
) -> str:
    """The system message may hold switches: /think, /no_think and /system_override."""
    system, turns = _split_system(messages)
    system = system or ""
    thinks = "/no_think" not in system and (enable_thinking or "/think" in system)
    instructions = system.replace("/no_think", "").replace("/think", "").rstrip()

    text = "<|im_start|>system\n"
    if "/system_override" in system:
        if tools:
            raise InputError("With /system_override, SmolLM3 is not shown any tools. Leave out one or the other.")
        text += instructions.replace("/system_override", "").rstrip() + "<|im_end|>\n"
    else:  # as in the model's own template, only tools bring an <|im_end|>
        text += _SMOLLM3_SYSTEM.format(
            date=strftime_now("%d %B %Y"),
            mode="/think" if thinks else "/no_think",
            instructions=instructions or (_SMOLLM3_THINKS if thinks else _SMOLLM3_NAME),
        )
        if tools:
            text += _SMOLLM3_TOOLS.format("\n".join(map(str, tools)))

    no_thought = "" if thinks else "<think>\n\n</think>\n"
    turns = [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in turns]
    text += _turns(turns, lambda turn, _: no_thought + turn["content"].lstrip("\n"))
    return f"{text}<|im_start|>assistant\n{no_thought}" if add_generation_prompt else text


_PADDLE_PICTURE = re.compile(r"<\|IMAGE_START\|>.*?<\|IMAGE_END\|>")


def paddleocr(messages: list[Turn], add_generation_prompt: bool, **unused: Any) -> str:
    """A turn's pictures come before its text, which names the task."""
    text = "<|begin_of_sentence|>"
    for message in messages:
        content = message["content"]
        if message["role"] == "system":
            text += f"{content}\n"
        elif message["role"] == "assistant":
            text += f"Assistant:\n{content}</s>"
        else:
            pictures = "".join(_PADDLE_PICTURE.findall(content))
            text += f"User: {pictures}{_PADDLE_PICTURE.sub('', content)}\n"
    return text + "Assistant:\n" if add_generation_prompt else text


# Each takes the variables of a Jinja chat template. One that names no `tools` gets them inlined, in Qwen's format.
CHAT_FORMATS: dict[str, Callable[..., str]] = {
    "chatml": plain_chatml,
    "chatml_thinking": qwen3,
    "gemma3": gemma3,
    "gemma4": gemma4.render,
    "hunyuan": hunyuan,
    "minicpm5": minicpm5,
    "paddleocr": paddleocr,
    "qwen3_5": qwen3_5,
    "smollm3": smollm3,
    "smolvlm": smolvlm,
}
