"""Count the chat templates in a folder that take tools through a whole round, and say why the others do not.

    python -m tools.count_templates FOLDER

A round is the tools, a call, its result, the answer and the next question. Every prompt on the way must hold all that
came before, and the call must be read back from the way the prompt shows it. No model runs.
Templates that cannot hold even a chat without tools, such as a reranker's, are named and counted apart.
"""

import argparse
import re
from collections import Counter
from datetime import date
from pathlib import Path

import tokenizers

from axllm.base.errors import AxllmError
from axllm.base.messages import parse_messages, parse_tools
from axllm.chat.reply_parser import ReplyStream
from axllm.chat.template import ChatTemplate
from axllm.tokenizer.tokenizer import REPLY_TAGS, Tokenizer
from axllm.tokenizer.vocabulary import Vocabulary

PARAMETERS = {
    "type": "object",
    "properties": {
        "flowerbed": {"type": "string", "description": "Which part of the garden"},
        "litres": {"type": "integer", "description": "How much to pour"},
    },
    "required": ["flowerbed"],
}
TOOLS = parse_tools(
    [
        {"name": "water_plants", "description": "Opens a valve", "parameters": PARAMETERS},
        {"name": "measure_rain", "description": "Reads the gauge", "parameters": {"type": "object", "properties": {}}},
    ]
)
TOOL_WORDS = [
    *("water_plants", "Opens a valve", "measure_rain", "Reads the gauge"),
    *("flowerbed", "Which part of the garden", "litres", "How much to pour"),
]
CALL = {
    "id": "call_0123456789abcdef01234567",
    "name": "water_plants",
    "arguments": {"flowerbed": "Tulip corner", "litres": 731},
}
SYSTEM = {"role": "system", "content": "You look after a garden."}
ROUND = [
    {"role": "user", "content": "The flowers look dry."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "The soil is wet now."},
    {"role": "assistant", "content": "I have watered them."},
    {"role": "user", "content": "And the lawn?"},
]


class RoundError(Exception):
    """Why a template does not get through the round."""


def load(source: str) -> ChatTemplate:
    """A template comes without its tokenizer. This one has a token for each of the reply's tags that it mentions."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.add_tokens([tag for tag in REPLY_TAGS if tag in source])
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatTemplate(Tokenizer(Vocabulary(inner)), {"default": source}, names, date(2025, 1, 1))


def holds_a_chat(template: ChatTemplate) -> bool:
    try:
        template.render(parse_messages([ROUND[0], *ROUND[3:]]))
    except AxllmError:
        return False
    return True


def check_round(template: ChatTemplate) -> None:
    for opening in ([], [SYSTEM]):
        for length in (1, 3, 5):  # wherever the model is to reply
            chat = [*opening, *ROUND[:length]]
            prompt = template.render(parse_messages(chat), TOOLS)
            for words in (*TOOL_WORDS, *(message["content"] for message in chat)):
                if words not in prompt:
                    raise RoundError(f"The prompt leaves out {words!r}.")
            if length > 1:
                check_call(template, prompt)


def check_call(template: ChatTemplate, prompt: str) -> None:
    """A model copies the calls that it sees."""
    reply_format = template.output.reply_format
    before = prompt.partition("Tulip corner")[0]
    for opening in re.finditer(re.escape(reply_format.opening), before):
        stream = ReplyStream([], reply_format, TOOLS, chat=False, thinking=False, strip_space=False, parallel=False)
        calls = stream.push(prompt[opening.start() :].encode()).tool_calls
        if [(call.name, call.arguments) for call in calls] == [(CALL["name"], CALL["arguments"])]:
            return
    raise RoundError("The prompt shows no call that can be read back.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="searched for .jinja files; copies count once")
    folder = parser.parse_args().folder
    paths = {path.read_text(encoding="utf-8").strip(): path for path in sorted(folder.rglob("*.jinja"))}
    if not paths:
        parser.error(f"{folder} holds no .jinja file")

    counts: Counter[str] = Counter()
    for source, path in paths.items():
        template = load(source)
        try:
            check_round(template)
        except (AxllmError, RoundError) as error:
            outcome = "take no tools" if holds_a_chat(template) else "hold no chat"
            print(f"{path.relative_to(folder)} ({outcome}): {error}")
        else:
            outcome = "list tools themselves" if template.input.lists_tools else "are given Qwen's list of tools"
        counts[outcome] += 1

    print(f"\nOf {len(paths)} distinct templates:")
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    if chats := len(paths) - counts["hold no chat"]:
        passed = chats - counts["take no tools"]
        print(f"{passed} of the {chats} that hold a chat take tools ({passed / chats:.1%}).")


if __name__ == "__main__":
    main()
