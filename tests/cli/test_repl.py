"""The REPL in a real pseudo-terminal, and with piped input."""

import json
import os
import subprocess
import time
from pathlib import Path

import pexpect
import pytest

from axllm import InputError
from axllm.cli.chat_input import read_entries
from tests.support import COMMAND, SMOL, axllm, tiny
from tests.support.emulator import LIVE, read_report
from tests.support.emulator.models import hollow_model, scripted_model, take_calls
from tests.support.terminal import Terminal


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_editing_chinese_pasting_and_history(checkpoint, locale):
    terminal = Terminal(checkpoint, "--max-tokens", 2, env={"LANG": locale, "LC_ALL": locale})
    terminal.enter("你好\x7f", r"first token [\d.]+ s · [\d.]+ tokens/s · 0 reused · context \d+/2559")
    terminal.enter("\x1b[200~one\r/two\rthree\x1b[201~", r"(?s:three.*)[1-9]\d* reused")
    assert terminal.history()[::2] == ["你", "one\n/two\nthree"]
    terminal.leave()
    terminal = Terminal(checkpoint)
    terminal.child.send("?")
    terminal.wait(r"> \?$")  # the history loads after the first drawing, so before this one
    terminal.child.send("\x7f")
    terminal.wait(">$")
    terminal.child.send("\x1b[A")
    terminal.wait("> /save chat.json")
    terminal.child.sendintr()
    terminal.wait("Ctrl-D or /quit leaves.\n>$")
    terminal.leave()


def test_ctrl_c_stops_only_the_reply(card, checkpoint, tmp_path):
    model = hollow_model(tmp_path / "slow", checkpoint, groups="16:2559:0,2048", hidden=64, vocab=448, times="newer")
    env = card.environment(paced=1) | {"AXEMU_REPORT": str(tmp_path / "report")}
    terminal = Terminal(model, "--logit-bias", '{"120": 100}', "--no-speculate", env=env)
    terminal.child.send("a" * 900 + "\r")
    terminal.wait(r"Reading .* [1-9]\d+/9")
    terminal.child.sendintr()
    terminal.wait("stopped\n>$")
    terminal.child.send("Hello\r")
    terminal.wait("xxx")
    terminal.child.sendintr()
    terminal.wait("x\n.*stopped\n>$")
    os.mkfifo("never-written")
    terminal.child.send("/load never-written\r")
    with open("never-written", "w"):  # returns once the command is reading
        terminal.child.sendintr()
        terminal.wait("Stopped.\n>$")
    stopped, question, answer = terminal.history()
    assert (stopped, question, set(answer)) == ("a" * 900, "Hello", {"x"})
    terminal.leave()
    assert not any(read_report(tmp_path / "report")[name] for name in LIVE)


def test_a_message_is_read_while_it_is_typed_and_a_command_is_not(card, checkpoint, tmp_path):
    model = scripted_model(checkpoint, tmp_path / "model", "red")
    terminal = Terminal(model)
    take_calls(model)
    for keys in ("/", "system the old ferry crosses the river at nine"):
        terminal.child.send(keys)
        time.sleep(0.7)
    terminal.enter("", "was replaced")
    assert not take_calls(model)
    terminal.child.send("the river is red and " * 5)
    deadline, record = time.monotonic() + 60, model / "passes.jsonl"
    while not record.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    terminal.enter("blue", r"red\n.* [1-9]\d+ reused")
    terminal.leave()


def test_typing_does_not_wait_for_the_model(card, checkpoint, tmp_path):
    model = scripted_model(checkpoint, tmp_path / "model", "red")
    terminal = Terminal(model)
    os.mkfifo(record := model / "passes.jsonl")  # a pass blocks when it records itself, until this is read
    terminal.child.send("the river is red and " * 3)
    time.sleep(1)
    terminal.child.send("still typing")
    terminal.wait("still typing")
    with record.open() as passes:
        record.unlink()
        assert passes.read()
    terminal.enter("", "red\n.*first token")
    terminal.leave()


def test_typing_ahead_waits_for_the_prompt_and_triple_quotes_join_lines(card, checkpoint, tmp_path):
    model = hollow_model(tmp_path / "slow", checkpoint, groups="16:2559:0,2048", hidden=64, vocab=448, times="newer")
    flags = ("--logit-bias", '{"120": 100}', "--no-speculate", "--max-tokens", 30)
    terminal = Terminal(model, *flags, env=card.environment(paced=1))
    terminal.child.send("first\r")
    terminal.wait("xx")
    terminal.child.send('/set max_tokens 1\r你好\x7f\r\x1b[200~a\rb\x1b[201~\r"""one\rtwo"""\rhalf'.encode())
    terminal.wait(r'\.\.\. two"""\nx\nfirst token.*\n> half$')
    assert "> first\n" + "x" * 30 + "\nfirst token" in terminal.text
    terminal.child.send("\x7f" * 4)
    assert terminal.history()[::2] == ["first", "你", "a\nb", "one\ntwo"]
    terminal.child.send("/bye\r")
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.getecho()
    assert terminal.child.wait() == 0


def test_ollamas_commands_and_triple_quotes_in_a_pipe(checkpoint):
    lines = 'gone\n/clear\n/set system """\nBe\nbrief.\n"""\n/set parameter max_tokens 1\n/?\n'
    lines += '"""/bye\n\n  two"""\n"""a""" b\n/history\n/bye\nnever read\n'
    done = axllm("chat", checkpoint, "--max-tokens", 2, "--logit-bias", '{"120": 100}', stdin=lines)
    history = 'system: Be\nbrief.\nuser: /bye\n\n  two\nassistant: x\nuser: """a""" b\nassistant: x\n'
    assert (done.stdout, "/help, /?" in done.stderr) == ("xx\nx\nx\n" + history, True)


def test_a_block_that_is_never_closed_is_not_sent(capsys):
    typed, piped = iter(['"""one', "/reset"]), iter(['"""one', "/reset"])
    with pytest.raises(InputError, match="no closing"):
        next(read_entries(lambda in_block: next(piped, None), is_typed=False))
    assert not list(read_entries(lambda in_block: next(typed, None), is_typed=True))
    assert "no closing" in capsys.readouterr().err


def test_reasoning_is_dimmed_and_escape_sequences_stay_out(tmp_path):
    folder = tiny.write_tokenizer(
        tiny.write_checkpoint(tmp_path / "model"), tiny.TEMPLATE + "{{ '<think>' if enable_thinking }}"
    )
    terminal = Terminal(folder, "--max-tokens", 3, "--logit-bias", '{"27": 100}')
    terminal.enter("Hello", "first token")
    assert b"\x1b\x1b" not in terminal.raw
    terminal.enter("/think on", "Thinking is on")
    terminal.enter('/set logit_bias {"120": 100}', "logit_bias=")
    terminal.enter("again", "xxx\n.*first token")
    assert b"\x1b[2mx\x1b[0m" in terminal.raw
    assert terminal.history() == ["Hello", "\x1b" * 3, "again", ""]
    terminal.leave()


def test_a_whole_piped_transcript(checkpoint):
    lines = """/system Be brief.
one
/set logit-bias {"121": 100}
two
/dd
/retry
//reset
/etc/hosts is a path
/save chat.json
/reset
/pp
/load chat.json
/undo
/history
/help
/set temperature -1
/nonsense
/undo 2
/load missing.json
/q
never read
"""
    done = axllm("run", checkpoint, "--max-tokens", 2, "--logit-bias", '{"120": 100}', stdin=lines, status=1)
    assert done.stdout.splitlines() == [
        *("xx", "yy", "yy", "yy", "yy", "system: Be brief."),
        *("system: Be brief.", "user: one", "assistant: yy", "user: /reset", "assistant: yy"),
    ]
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error")]
    causes = ("temperature", "/nonsense", "/undo takes nothing", "missing.json")
    assert all(cause in line for cause, line in zip(causes, errors, strict=True))
    assert "/undo, /dd" in done.stderr


def test_saving_keeps_links_modes_and_odd_text(checkpoint):
    Path("private.json").write_text(json.dumps(saved := [{"role": "user", "content": "\ud83d"}]))
    Path("private.json").chmod(0o600)
    Path("link.json").symlink_to("private.json")
    os.mkfifo("pipe")
    done = axllm("chat", checkpoint, stdin="/load link.json\n/save link.json\n/save ~chat.json\n/save pipe\n", status=1)
    assert [json.loads(Path(name).read_text())["messages"] for name in ("private.json", "~chat.json")] == [saved] * 2
    assert (Path("private.json").stat().st_mode & 0o777, Path("pipe").is_fifo()) == (0o600, True)
    assert done.stderr.count("Error") == 1


def test_a_full_context_says_so_and_the_saved_chat_is_whole(checkpoint):
    questions = [f"Hello {number}" for number in range(12)]
    lines = "\n".join([*questions, "/save chat.json"])
    done = axllm("chat", checkpoint, "--max-context", 100, "--max-tokens", 4, "--system", "red", stdin=lines)
    assert "no longer reads the oldest" in done.stderr
    system, *turns = json.loads(Path("chat.json").read_text())["messages"]
    assert (system["content"], [message["content"] for message in turns[::2]]) == ("red", questions)


def test_a_reply_that_loops_is_cut_unless_the_guard_is_off(checkpoint):
    lines = "one\n/set runaway-guard off\ntwo\n/set runaway-guard\nthree\n"
    done = axllm("chat", checkpoint, "--logit-bias", '{"120": 100}', "--max-tokens", 150, stdin=lines)
    assert list(map(len, done.stdout.splitlines())) == [128, 150, 128]
    assert done.stderr.count("stuck in a loop") == 2


def test_a_reader_that_leaves_early(checkpoint):
    command = [*COMMAND, "generate", checkpoint, "Hello", "--logit-bias", '{"10": 100}']
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_a_real_chat_remembers_its_first_turn(smol):
    done = axllm("chat", SMOL, "--max-tokens", 20, stdin="The password is tulip.\nWhat is the password?\n")
    assert "tulip" in done.stdout.splitlines()[-1].lower()
