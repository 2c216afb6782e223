"""`axllm chat` and `axllm generate`: replies in the terminal, and the chat's slash commands."""

import json
import math
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from axllm.api.llm import LLM
from axllm.api.precompute import store_opening
from axllm.api.stream import Stream
from axllm.base.errors import AxllmError, CacheError, InputError
from axllm.base.files import atomic_write, encode_json, parse_json, read_json, read_stdin, stdin_lines, user_path
from axllm.base.messages import Message, count_instructions, parse_messages, with_pictures, with_system
from axllm.base.options import OPTION_NAMES, with_defaults
from axllm.base.pictures import Picture, open_picture
from axllm.base.results import Chunk, Reply
from axllm.cli.chat_input import QUOTES, Keyboard, ReadAhead, holding_keys, read_entries
from axllm.cli.flags import Flags, Prompting
from axllm.cli.logs import log_reply
from axllm.cli.terminal import note, print_json, progress_bar, say

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(flags: Flags) -> int:
    prompting = flags.prompting()
    if flags.model is None:
        flags.model = DEFAULT_VISION_MODEL if prompting.pictures else DEFAULT_MODEL
    with holding_keys(), flags.load(prompting.pictures) as llm:
        good = Repl(llm, prompting, flags.encoding).run()
    return 0 if good or sys.stdin.isatty() else 1


def generate(flags: Flags) -> None:
    prompting, prompt = flags.prompting(), flags.prompt
    if prompt == "-":
        prompt = read_stdin(flags.encoding).rstrip("\n")
        if not (prompt.strip() or prompting.pictures):
            raise InputError("Standard input is empty, so there is no prompt.")
    with flags.load(prompting.pictures) as llm, progress_bar("Reading") as progress:
        stream = llm.engine.submit(prompting.prepare(llm.engine, prompt), progress)
        if flags.json:
            log_reply(stream.result())
            print_json(asdict(stream.result()))
            return
        reply = show_reply(stream, prompting.options.get("n", 1) > 1)
        if sys.stderr.isatty():
            note(status_line(reply, llm.max_context))


_ENDINGS = {
    "cancelled": "stopped",
    "timeout": "cut at the time limit",
    "length": "cut at the length limit",
    "runaway": "stuck in a loop, so it was cut",
}


def show_reply(stream: Stream, several: bool = False) -> Reply:
    """Reasoning is dimmed, on stderr. `several` choices come one after another when all are done."""
    with stream:
        if several:
            for choice in stream.result().choices:
                _show([Chunk(0, choice.text, choice.reasoning, choice.tool_calls)])
        else:
            _show(stream)
        log_reply(stream.result())
        return stream.result()


def _show(chunks: Iterable[Chunk]) -> None:
    thinking = False
    try:
        for chunk in chunks:
            if chunk.reasoning:
                thinking = True
                note(chunk.reasoning, end="")
            if thinking and (chunk.text or chunk.tool_calls):
                thinking = False
                note("\n")
            say(chunk.text)
            for call in chunk.tool_calls:
                say("\n" + json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False))
    finally:
        say("\n")


def status_line(reply: Reply, limit: int) -> str:
    stats, usage = reply.stats, reply.usage
    encoder = f" (encoder {stats.encoder_time:.2f} s)" if stats.encoder_time else ""
    parts = [
        f"first token {stats.time_to_first_token:.2f} s{encoder}",
        f"{stats.decode_tokens_per_second:.1f} tokens/s",
        f"{usage.cached_tokens} reused",
        f"context {usage.prompt_tokens + len(reply.token_ids)}/{limit}",
    ]
    return " · ".join(filter(None, [*parts, _ENDINGS.get(reply.finish_reason)]))


_TEXT_ONLY, _WITH_PICTURES = 1, 2  # the format's versions; the second holds pictures as data URLs
_MAX_BYTES = 256 << 20


def save_chat(path: Path, messages: list[Message]) -> None:
    version = _WITH_PICTURES if any(message.pictures for message in messages) else _TEXT_ONLY
    plain = [message.as_dict(Picture.data_url) for message in messages]
    data = encode_json({"format": "axllm-chat", "version": version, "messages": plain}, indent=1)
    if len(data) > _MAX_BYTES:
        raise InputError(f"The chat is larger than the {_MAX_BYTES >> 20} MiB that /load reads, so it was not saved.")
    with atomic_write(path) as file:
        file.write(data)


def load_chat(path: Path, encoding: str | None = None) -> list[Message]:
    """A saved chat, or a bare list of messages. It is a whole history, so it may hold more pictures than a request."""
    if encoding and path.is_file():
        with open(path, "rb") as file:
            if b'"axllm-chat"' in file.read(64):  # /save writes UTF-8, whatever --encoding says
                encoding = None
    saved = read_json(path, limit=_MAX_BYTES, encoding=encoding)
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    return [] if messages == [] else parse_messages(messages, folder=path.parent, max_pictures=math.inf)


# How the vendor's chat and Ollama spell the commands.
_ALIASES = {"q": "quit", "exit": "quit", "bye": "quit", "dd": "undo", "pp": "history", "clear": "reset", "?": "help"}
_OLLAMA_SET = {"system": "/system", "parameter": "/set", "think": "/think on", "nothink": "/think off"}
_WITHOUT_ARGUMENT = ("reset", "undo", "retry", "history")  # so "/undo 3" must not pass for done
# A path such as /etc/hosts is a message, and so is anything after a doubled slash.
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_DEFAULTS: dict[str, Any] = {"trim": True, "runaway_guard": True}


class Repl:
    """Each `do_` method is a slash command, and its docstring is its help."""

    def __init__(self, llm: LLM, prompting: Prompting, encoding: str | None) -> None:
        self._llm, self._engine, self._encoding = llm, llm.engine, encoding
        self._options = _DEFAULTS | prompting.options
        self._talk = llm.conversation(prompting.system)
        self._attached = list(prompting.pictures)  # they go with the next message
        self._commands: dict[str, Callable[[str], None]] = {
            name[3:]: getattr(self, name) for name in vars(Repl) if name.startswith("do_")
        }
        self._running = True
        self._left_out = 0  # how many messages the last prompt left out
        self._engine.check(self._options)

    def run(self) -> bool:
        """Returns whether every line worked."""
        self._store_system()
        good = True
        for line, may_be_command in self._entries():
            try:
                if may_be_command:
                    self._handle(line.strip("\r\n"))
                else:
                    self._send(line)
            except (AxllmError, OSError) as error:
                good = False
                note(f"Error: {error}")
            except KeyboardInterrupt:  # during a command, or a second one as a reply stops
                if not sys.stdin.isatty():
                    raise
                note("Stopped.")
            if not self._running:
                break
        if self._attached and not sys.stdin.isatty():
            good = False
            note("Error: The chat ended with no message about the attached pictures.")
        return good

    def _entries(self) -> Iterator[tuple[str, bool]]:
        if not sys.stdin.isatty():
            lines = stdin_lines(self._encoding)
            return read_entries(lambda in_block: next(lines, None), is_typed=False)
        if self._attached:
            self._show_attached()
        ahead = ReadAhead(self._prefill)
        keyboard = Keyboard(self._commands, lambda text: ahead.update(text and _message(text)))
        note(f"{self._llm.name} on {self._engine.device}. /help lists the commands.")
        return keyboard.entries()

    def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.strip()):
            name = _ALIASES.get(command[1], command[1])
            if name not in self._commands:
                raise InputError(f"There is no command /{name}. /help lists them; //{name} sends it as text.")
            if command[2] and name in _WITHOUT_ARGUMENT:
                raise InputError(f"/{command[1]} takes nothing after it. //{command[1]} sends the line as text.")
            self._commands[name](command[2] or "")
        elif text := _message(line):
            self._send(text)

    def _send(self, text: str) -> None:
        if text.strip():
            self._ask(self._turn(text))
            self._attached = []

    def _turn(self, text: str) -> list[Message]:
        return with_pictures([Message("user", text)], self._attached)

    def _prefill(self, text: str, cancel: threading.Event) -> None:
        if text.strip() != "/":  # a command is about to follow
            self._talk.prefill(self._turn(text), cancel=cancel, **self._options)

    def _ask(self, turn: list[Message]) -> bool:
        """Returns whether the model began a reply before it was stopped."""
        cancel = threading.Event()
        before = signal.signal(signal.SIGINT, lambda number, frame: cancel.set())
        try:
            with progress_bar("Reading") as progress:
                stream = self._talk.send(turn, stream=True, cancel=cancel, progress=progress, **self._options)
                reply = show_reply(stream, (self._options.get("n") or 1) > 1)
        finally:
            signal.signal(signal.SIGINT, before)
        if reply.dropped_messages not in (0, self._left_out):
            note(f"The chat is long, so the model no longer reads the oldest {reply.dropped_messages} messages.")
        self._left_out = reply.dropped_messages
        note(status_line(reply, self._llm.max_context))
        return bool(reply.token_ids)

    def _system(self) -> list[Message]:
        history = self._history()
        return history[: count_instructions(history)]

    def _history(self) -> list[Message]:
        return parse_messages(self._talk.messages) if self._talk.messages else []

    def _store_system(self) -> None:
        """So that the next start need not compute it."""
        if self._system():
            try:
                with progress_bar("Reading the system prompt") as progress:
                    options = self._engine.options(self._options)
                    store_opening(self._engine, self._system(), options, pinned=False, progress=progress)
            except CacheError as error:
                note(f"Warning: The next start will read the system prompt again, which is slow. {error}")
            except KeyboardInterrupt:
                note("Stopped.")

    def _show_attached(self) -> None:
        note(f"The next message gets {' '.join(map(_label, self._attached)) or 'no picture'}.")

    def do_help(self, argument: str) -> None:
        """: this list"""
        for name, command in self._commands.items():
            usage, _, text = (command.__doc__ or "").partition(": ")
            others = "".join(f", /{alias}" for alias, target in _ALIASES.items() if target == name)
            note(f"{f'/{name}{others} {usage}':24}{text}")
        note(f"Ctrl-C stops a reply. Pasted lines are one message, and so are lines between {QUOTES} and {QUOTES}.")

    def do_image(self, argument: str) -> None:
        """[FILE]: attach a picture to the next message"""
        if argument:
            pictures = [*self._attached, open_picture(_path(argument, "/image door.jpg"))]
            self._llm.engine.check_pictures(pictures)
            self._attached = pictures
        self._show_attached()

    def do_reset(self, argument: str) -> None:
        """: start again, with the same system prompt"""
        self._talk.reset()
        self._attached = []
        note("The chat starts again.")

    def do_undo(self, argument: str) -> None:
        """: drop the last picture that waits to be sent, or else the last turn"""
        if self._attached:
            self._attached.pop()
            self._show_attached()
            return
        note("The last turn was dropped." if self._talk.undo() else "There is nothing to undo.")

    def do_retry(self, argument: str) -> None:
        """: answer the last question again"""
        history = list(self._talk.messages)
        removed = self._talk.undo()
        if not removed:
            raise InputError("There is nothing to retry.")
        answered = False
        try:
            answered = self._ask(parse_messages(removed[:1]))
        finally:
            if not answered:
                self._talk.messages[:] = history

    def do_history(self, argument: str) -> None:
        """: print the chat"""
        for message in self._talk.messages:
            content = message["content"]
            text = content if isinstance(content, str) else " ".join(map(_readable_part, content))
            say(f"{message['role']}: {text}\n")

    def do_system(self, argument: str) -> None:
        """[TEXT]: show or replace the system prompt"""
        if not argument:
            system = self._engine.requests.with_system(self._system())
            note(system[0].text if system else "There is no system prompt.")
            return
        new = with_system([], argument)
        requests = self._engine.requests
        requests.opening(new, self._engine.options(self._options))  # refuses one that is too long
        self._talk.messages[: len(self._system())] = [message.as_dict() for message in new]
        note("The system prompt was replaced.")

    def do_set(self, argument: str) -> None:
        """[OPTION [VALUE]]: show options, or set one; without a value, to its default"""
        first, _, rest = argument.partition(" ")
        if first in _OLLAMA_SET:
            self._handle(f"{_OLLAMA_SET[first]} {rest}")
            return
        if argument:
            name, _, text = re.sub(r"\s*=\s*|\s+", " ", argument, count=1).partition(" ")
            name = name.lstrip("-").replace("-", "_")
            try:
                value = parse_json({"on": "true", "off": "false"}.get(text, text or "null"))
            except ValueError:
                value = text
            value = text if name in ("stop", "adapter") and type(value) in (int, float) else value
            self._engine.check(self._options | {name: value})
            self._options[name] = _DEFAULTS.get(name) if value is None else value
        shown = {key: x for key, x in with_defaults(self._options, self._engine.defaults).items() if x is not None}
        names = sorted(shown.keys() & OPTION_NAMES)
        note(", ".join(f"{name}={json.dumps(shown[name], ensure_ascii=False):.60}" for name in names))

    def do_think(self, argument: str) -> None:
        """[on|off]: let a reasoning model think first"""
        if argument not in ("", "on", "off"):
            raise InputError("Use /think on or /think off.")
        now = self._engine.requests.thinks(self._engine.options(self._options))
        self._options["enable_thinking"] = argument == "on" if argument else not now
        note(f"Thinking is {'on' if self._options['enable_thinking'] else 'off'}.")

    def do_save(self, argument: str) -> None:
        """FILE: save the chat as JSON"""
        save_chat(_path(argument, "/save chat.json"), self._history())
        note(f"Saved {len(self._talk.messages)} messages.")

    def do_load(self, argument: str) -> None:
        """FILE: go on with a saved chat"""
        loaded = load_chat(_path(argument, "/load chat.json"), self._encoding)
        self._talk.messages[:] = [message.as_dict() for message in loaded]
        note(f"Loaded {len(self._talk.messages)} messages.")

    def do_quit(self, argument: str) -> None:
        """: leave"""
        self._running = False


def _message(line: str) -> str | None:
    """What a line says to the model. None for a command or a blank line."""
    if not line.strip() or _COMMAND.fullmatch(line.strip()):
        return None
    return line[1:] if re.match(r"//[a-z?]", line) else line


def _label(picture: Picture) -> str:
    width, height = picture.size
    return f"[picture {width}x{height}]"


def _readable_part(part: dict[str, Any]) -> str:
    if part["type"] == "video":
        return f"[video of {len(part['video'])} frames]"
    return _label(part["image"]) if part["type"] == "image" else part["text"]


def _path(argument: str, example: str) -> Path:
    if not (name := argument.strip("'\"")) or "\0" in name:
        raise InputError(f"Name a file, as in: {example}")
    return user_path(name)
