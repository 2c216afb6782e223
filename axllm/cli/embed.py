"""The command that turns texts into vectors."""

from pathlib import Path
from typing import Any

import click

from axllm.cli import flags

_TEXTS_PER_NOTE = 1000  # where there is no terminal for a bar


@click.command()
@click.argument("model", type=flags.MODEL)
@click.argument("source", metavar="IN", type=flags.FILE)
@click.option("-o", "--output", required=True, type=flags.FILE, help="The vectors, as a .jsonl or .npy file.")
@click.option("--instruction", help="The task that the texts are queries for. Leave it out for documents.")
@click.option("--dimensions", type=click.IntRange(1), metavar="N", help="Keep the first N numbers of each vector.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, instead of refusing it.")
@flags.encoding
@flags.loading_any_model
def embed(
    model: str,
    source: Path,
    output: Path,
    instruction: str | None,
    dimensions: int | None,
    truncate: bool,
    **given: Any,
) -> None:
    """Turn each line of a file into a vector.

    IN has one text on each line. If its name ends in .jsonl, .json, .csv or .tsv, each row has a "text".
    """
    from axllm.api.embedder import Embedder
    from axllm.cli import terminal
    from axllm.cli.embed_file import EmbedJob

    job = EmbedJob(source, output, given["encoding"])
    next_note = _TEXTS_PER_NOTE

    def note_progress(done: int, total: int) -> None:
        nonlocal next_note
        if done >= next_note:
            terminal.note(f"{done}/{total} texts")
            next_note += _TEXTS_PER_NOTE

    with (
        flags.open_log(given),
        flags.open_model(Embedder, model, given) as embedder,
        terminal.progress_bar("Texts") as bar,
    ):
        width = job.run(embedder, instruction, dimensions, truncate, bar or note_progress)
    terminal.note(f"{job.total} vectors of {width} numbers in {output}")
