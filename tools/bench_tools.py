"""How many of a small model's tool calls are valid, and how many are right, with and without enforcement.

It runs a real model on the simulator, greedily. A language model wrote the 100 spoken-style commands and their calls.

python -m tools.bench_tools [WAY...]
"""

import json
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import jsonschema

from axllm import LLM
from axllm.api.requests import RequestBuilder
from axllm.chat.reply_parser import ReplyStream

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMMANDS = json.loads((Path(__file__).parent / "data/home_commands.json").read_text())["commands"]
SYSTEM = {"role": "system", "content": "You control a home. Answer each command with a tool call."}
MAX_TOKENS = 48
AT_ONCE = 25
WAYS = ("unenforced", "auto", "required")


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


def one_of(*values):
    return {"type": "string", "enum": list(values)}


ROOM = one_of("kitchen", "bedroom", "hall", "bathroom")
TOOLS = [
    tool("set_light", "Switch a light.", room=ROOM, state=one_of("on", "off")),
    tool("set_temperature", "Set the thermostat.", degrees={"type": "integer", "minimum": 10, "maximum": 30}),
    tool("start_timer", "Start a timer.", minutes={"type": "integer", "minimum": 1, "maximum": 120}),
    tool("set_lock", "Lock or unlock a door.", door=one_of("front", "back", "garage"), locked={"type": "boolean"}),
    tool("play_music", "Play music.", genre=one_of("jazz", "rock", "pop", "classical")),
]
VALIDATORS = {tool["name"]: jsonschema.Draft202012Validator(tool["parameters"]) for tool in TOOLS}


def is_valid(call):
    return call.name in VALIDATORS and VALIDATORS[call.name].is_valid(call.arguments)


def judge(command, reply):
    calls = reply.tool_calls
    if not calls:
        return "no call"
    if not all(map(is_valid, calls)):
        return "invalid"
    is_right = [(call.name, call.arguments) for call in calls] == [(command["name"], command["arguments"])]
    return "right" if is_right else "valid but wrong"


def measure(llm, way):
    options = {"tools": TOOLS, "tool_choice": "required" if way == "required" else "auto", "parallel_tool_calls": False}
    chats = [[SYSTEM, {"role": "user", "content": command["say"]}] for command in COMMANDS]
    with ExitStack() as stack:
        if way == "unenforced":  # the product has no switch for this
            stack.enter_context(patch.object(RequestBuilder, "_call_grammar", return_value=None))
            stack.enter_context(patch.object(ReplyStream, "_keeps_to_schema", return_value=True))
        for start in range(0, len(chats), AT_ONCE):
            replies = llm.chat_many(chats[start : start + AT_ONCE], max_tokens=MAX_TOKENS, temperature=0, **options)
            for command, reply in zip(COMMANDS[start:], replies, strict=False):
                verdict = judge(command, reply)
                said = [(call.name, call.arguments) for call in reply.tool_calls] or reply.text
                print(f"{way}, {verdict}: {command['say']} -> {said!r}", file=sys.stderr, flush=True)
                yield verdict


def main():
    print("| Way | Valid | Right | Delivered invalid | No call |\n|---|---|---|---|---|")
    with LLM(MODEL, parallel=AT_ONCE) as llm:
        for way in sys.argv[1:] or WAYS:
            count = Counter(measure(llm, way))
            valid = count["right"] + count["valid but wrong"]
            print(f"| {way} | {valid} | {count['right']} | {count['invalid']} | {count['no call']} |", flush=True)
            if count["invalid"] and way != "unenforced":
                sys.exit("An invalid call was delivered.")


if __name__ == "__main__":
    main()
