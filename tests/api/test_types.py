"""What a user's editor and type checker make of the public calls."""

import inspect
import re
import subprocess
import sys

from axllm import LLM, Conversation, Embedder
from axllm.api.settings import SETTINGS, LLMSettings
from axllm.base.options import OPTIONS, ReplyOptions
from tests.support import ROOT

PROGRAM = """
import threading
from pydantic import BaseModel
from typing_extensions import assert_type
from axllm import LLM, Chunk, Embedder, Reply, Stream

def light(room: str) -> None: ...
class Lamp(BaseModel): ...

chat = [{"role": "user", "content": "Hello"}]
with LLM("model", backend="sim", parallel=2, cache_dir="caches") as llm:
    talk = llm.conversation("Be brief.", tools=[light], facts=lambda: {"hour": 8}, max_tool_rounds=2)
    assert_type(llm.chat(chat, max_tokens=3, stop=["."], seed=None, cancel=threading.Event()), Reply)
    assert_type(llm.chat(chat, stream=True), Stream)
    assert_type(llm.chat(chat, stream=bool(chat)), Reply | Stream)
    assert_type(next(llm.generate("Once", stream=True, logit_bias={3: -1})), Chunk)
    assert_type(llm.generate([1, 2], logprobs=True, adapter=False), Reply)
    assert_type(talk.send("Hello", temperature=0), Reply)
    assert_type(talk.send("Hello", stream=True), Stream)
    assert_type(llm.chat_many([chat], progress=lambda done, total: None), list[Reply])
    assert_type(llm.chat(chat, json_schema=Lamp), Reply)

    llm.chat(chat, json_schema=Lamp())  # rejected
    llm.chat(chat, json_schema=int)  # rejected
    llm.chat(chat, max_token=3)  # rejected
    llm.chat(chat, max_tokens="3")  # rejected
    llm.chat(chat, facts="8:15")  # rejected
    llm.chat_many([chat], max_token=3)  # rejected
    llm.generate("Once", max_token=3)  # rejected
    llm.prefill(chat, max_token=3)  # rejected
    llm.render(chat, max_token=3)  # rejected
    llm.classify(chat, ["yes", "no"], temperature=1)  # rejected
    llm.precompute("Be brief.", adaptor="polite")  # rejected
    llm.conversation(max_token=3)  # rejected
    talk.send("Hello", max_token=3)  # rejected
    talk.prefill("Hel", max_token=3)  # rejected
LLM("model", backend="gpu")  # rejected
Embedder("model", cache_dir="caches")  # rejected
Embedder("model", final_norm=False).encode("Hello", dimension=8)  # rejected
"""


def test_mypy_rejects_each_mistake_and_nothing_else_in_a_program_and_the_examples(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    examples = sorted(ROOT.glob("examples/*.py"))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program, *examples]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = {(name, int(line)) for name, line in re.findall(r"(\w+)\.py:(\d+): error", report)}
    marked = {("program", at) for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# rejected")}
    assert errors == marked, report


def test_every_option_and_setting_has_a_typed_keyword():
    assert ReplyOptions.__annotations__.keys() == OPTIONS.keys()
    assert LLMSettings.__annotations__.keys() == SETTINGS.keys()


def test_no_public_call_takes_untyped_keywords():
    for public in (LLM, Conversation, Embedder):
        for name, method in inspect.getmembers(public, inspect.isfunction):
            for parameter in inspect.signature(method).parameters.values():
                assert parameter.kind is not parameter.VAR_KEYWORD or "Unpack" in str(parameter.annotation), name
