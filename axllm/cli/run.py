"""The commands that generate text: chat, generate and batch."""

import sys
from pathlib import Path
from typing import Any

import click

from axllm.base.errors import InputError
from axllm.cli import flags

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_raw = click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")


@click.command()
@click.argument("model", type=flags.MODEL, required=False)
@flags.answering
@flags.logs
def chat(model: str | None, **given: Any) -> int:
    """Chat in the terminal. When input is piped, each line is one turn or command.

    Without MODEL, SmolLM2-360M-Instruct is downloaded and runs on the simulator; with --image, SmolVLM-256M-Instruct.
    """
    from axllm.cli.chat_input import holding_keys
    from axllm.cli.repl import Repl

    system, options, pictures = flags.system_prompt(given), flags.options(given), flags.pictures(given)
    if model is None:
        model = DEFAULT_VISION_MODEL if pictures else DEFAULT_MODEL
    with holding_keys(), flags.load(model, given, pictures) as llm:
        good = Repl(llm, system, options, pictures, given["encoding"]).run()
    return 0 if good or sys.stdin.isatty() else 1


run = click.Command("run", params=chat.params, callback=chat.callback, help="The same as chat.")


@click.command()
@click.argument("model", type=flags.MODEL)
@click.argument("prompt")
@_raw
@flags.as_json
@flags.answering
@flags.logs
def generate(model: str, prompt: str, raw: bool, as_json: bool, **given: Any) -> None:
    """Answer one prompt. A PROMPT of - is read from standard input."""
    from dataclasses import asdict

    from axllm.api.pictures import with_pictures
    from axllm.api.reply_log import log_reply
    from axllm.base.files import read_stdin
    from axllm.base.messages import Message, with_system
    from axllm.cli import terminal
    from axllm.cli import terminal as replies

    system, options, pictures = flags.system_prompt(given, raw), flags.options(given), flags.pictures(given, raw)
    if prompt == "-":
        prompt = read_stdin(given["encoding"]).rstrip("\n")
        if not (prompt.strip() or pictures):
            raise InputError("Standard input is empty, so there is no prompt.")
    with flags.load(model, given, pictures) as llm, terminal.progress_bar("Reading") as progress:
        if raw:
            stream = llm.generate(prompt, stream=True, progress=progress, **options)
        else:
            messages = with_system(with_pictures([Message("user", prompt)], pictures), system)
            stream = llm.chat(messages, stream=True, progress=progress, **options)
        if as_json:
            log_reply(stream.result())
            terminal.print_json(asdict(stream.result()))
        else:
            reply = replies.show_reply(stream, options.get("n", 1) > 1)
            if sys.stderr.isatty():
                terminal.note(replies.status_line(reply, llm.max_context))


@click.command()
@click.argument("model", type=flags.MODEL)
@click.argument("source", metavar="IN", type=flags.FILE)
@click.option("-o", "--output", required=True, type=flags.FILE, help="The results. An unfinished file is resumed.")
@click.option("--restart", is_flag=True, help="Overwrite the output instead of resuming.")
@click.option("--resume-anyway", is_flag=True, help="Resume although the model or flags may have changed.")
@flags.parallel
@_raw
@flags.answering
@flags.logs
def batch(model: str, source: Path, output: Path, restart: bool, resume_anyway: bool, raw: bool, **given: Any) -> None:
    """Answer each row of a file: JSON Lines, a JSON array or CSV. An IN of - is standard input."""
    from axllm.cli import terminal
    from axllm.cli.batch import Batch

    system, options, pictures = flags.system_prompt(given, raw), flags.options(given), flags.pictures(given, raw)
    job = Batch(source, output, restart, given["encoding"], resume_anyway)
    if job.done:
        terminal.note(f"Resuming after {job.done} of {job.total} rows.")
    with flags.load(model, given, pictures) as llm, terminal.progress_bar("Rows") as progress:
        for done in job.run(llm, options, system, raw, pictures, flags.settings(given)):
            if progress:
                progress(done, job.total)
            elif done % 100 == 0:
                terminal.note(f"{done}/{job.total} rows")
    sums, speed = job.totals.sums, job.tokens_per_second
    terminal.note(
        f"{job.done}/{job.total} rows in {output}, {job.errors} with errors · {speed:.1f} tokens/s"
        f" · {sums['cached_tokens']} of {sums['prompt_tokens']} prompt tokens reused"
    )
    if job.errors and job.errors == job.total:
        raise InputError(f"No row succeeded. {job.first_error or f'The errors are in {output}.'}")
    if job.first_error:
        terminal.note(f"The first error: {job.first_error}")
