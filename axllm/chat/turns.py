"""A chat as templates take it, and Qwen's way to write tools into its turns, for a template that has no tools.

The list of tools is worded as Qwen's models were trained on it, so it cannot change.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from axllm.tokenizer.tokenizer import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL

Turn = dict[str, Any]  # a message, as a template takes it
Listing = dict[str, Any]  # a tool, likewise
Source = dict[str, str] | Callable[..., str]  # Jinja templates by name, or a function with their variables
Content = str | list[dict[str, str]]  # a list of parts only for a template that takes them
WriteResult = Callable[[str, Content], Content]  # from a function's name and its result

_TOOLS = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{}
</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""

to_json = partial(json.dumps, ensure_ascii=False)


def list_tools(tools: list[Listing]) -> str:
    return "\n".join(map(to_json, tools))


def as_parts(content: Content) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join(separator: str, contents: list[Content]) -> Content:
    parts = [part for content in contents for part in (*as_parts(separator), *as_parts(content))][1:]
    return "".join(part["text"] for part in parts) if all(isinstance(x, str) for x in contents) else parts


def split_reasoning(message: Turn) -> tuple[str, str]:
    """An assistant's reasoning and answer, whether they came apart or in one text."""
    content = message["content"]
    if "reasoning_content" in message or END_THINK not in content:
        return message.get("reasoning_content", ""), content
    reasoning = content.partition(END_THINK)[0].rpartition(THINK)[2]
    return reasoning.strip("\n"), content.rpartition(END_THINK)[2].lstrip("\n")


def result_in_tags(name: str, result: Content) -> Content:
    return join("\n", ["<tool_response>", result, "</tool_response>"])


def result_in_words(name: str, result: Content) -> Content:
    """For a model that does not know Qwen's tags, and would repeat them in its answer."""
    return join(" ", [f"Result of {name}:", result])


def results_as_user_turns(messages: list[Turn], write_result: WriteResult = result_in_tags) -> list[Turn]:
    """Each run of tool results becomes one user turn, marked `from_tool`."""
    turns: list[Turn] = []
    names: dict[str, str] = {}  # by a call's id
    for message in messages:
        if message["role"] != "tool":
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            turns.append(message)
            continue
        name = message.get("name") or names.get(message.get("tool_call_id", ""), "the call")
        result = write_result(name, message["content"])
        if turns and turns[-1].get("from_tool"):
            turns[-1]["content"] = join("\n", [turns[-1]["content"], result])
        else:
            turns.append({"role": "user", "content": result, "from_tool": True})
    return turns


def ask_for_answers(turns: list[Turn]) -> list[Turn]:
    """After results. Without it, a small model that was not trained for tools only repeats its call."""
    request = "Now answer me in a plain sentence."
    return [x | {"content": join("\n\n", [x["content"], request])} if x.get("from_tool") else x for x in turns]


def inline_tools(messages: list[Turn], tools: list[Listing], write_result: WriteResult) -> list[Turn]:
    """The same chat in plain system, user and assistant turns."""
    turns: list[Turn] = []
    for message in results_as_user_turns(messages, write_result):
        calls = [f"{TOOL_CALL}\n{to_json(x['function'])}\n{END_TOOL_CALL}" for x in message.get("tool_calls", ())]
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        turns.append(plain | {"content": join("\n", list(filter(None, [message["content"], *calls])))})
    if tools:
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": join("\n\n", [*system, _TOOLS.format(list_tools(tools))])})
    return turns
