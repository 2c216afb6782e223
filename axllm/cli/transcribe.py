"""`axllm transcribe`: write down what is said in recordings."""

import math
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from axllm.api.transcriber import Transcriber
from axllm.base.errors import InputError
from axllm.base.files import atomic_write, json_line
from axllm.base.results import Transcript
from axllm.cli import terminal
from axllm.cli.flags import Flags
from axllm.speech.audio import RATE

DEFAULT_MODEL = "openai/whisper-tiny"
_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


def transcribe(flags: Flags) -> int:
    flags.model, files = _model_and_files(flags.arguments)
    targets = _targets(files, flags.output_dir, flags.format)
    if not any(map(os.path.exists, files)):  # before a model is downloaded or loaded for nothing
        raise InputError(f"There is no file {files[0]}.")
    failed = False
    with flags.open_model(Transcriber) as ears:
        # A bad flag is the command's error, and not each file's. Silence never reaches the model.
        ears.transcribe(np.zeros(RATE, np.float32), sample_rate=RATE, **_request(flags))
        for file in files:
            try:
                heard = _hear(ears, file, flags)
            except InputError as error:
                failed = True
                print(terminal.printable(f"Error in {file}: {error}"), file=sys.stderr)
                continue
            if not heard.text:
                terminal.note(f"No speech was heard in {file}.")
            if targets:
                _write(targets[file], file, heard, flags.format)
            elif flags.format == "json":
                terminal.print_json(_record(file, heard))
            else:
                label = f"{file}: " if len(files) > 1 else ""
                terminal.say(label + _as_text(heard, flags.format))
    return int(failed)


def _model_and_files(arguments: tuple[str, ...]) -> tuple[str, list[Path]]:
    """A model is a folder, a hub id or a name, and recordings come after it. Anything else starts the recordings."""
    first, *rest = arguments
    path = Path(os.path.expanduser(first))
    if path.is_dir() or path.suffix == ".axmodel":
        is_model = True
    else:
        is_model = not path.exists() and bool(rest) and not _looks_like_recording(path)
    if is_model and not rest:
        raise InputError(f"{first} is not a recording. Give the files after the model: axllm transcribe MODEL FILE...")
    return (first, list(map(Path, rest))) if is_model else (DEFAULT_MODEL, list(map(Path, arguments)))


def _looks_like_recording(path: Path) -> bool:
    """For a file that is missing, so that it is not asked of the hub."""
    return path.suffix.lower() in (".wav", ".mp3", ".m4a", ".mp4", ".aac", ".ogg", ".opus", ".webm", ".flac")


def _targets(files: list[Path], folder: Path | None, form: str) -> dict[Path, Path]:
    """Where each file's transcript goes. Empty if all go to stdout."""
    if folder is None:
        if len(files) > 1 and form in ("srt", "vtt"):
            raise InputError("Subtitles need a file for each recording. Name a folder for them with --output-dir.")
        return {}
    sources: dict[Path, Path] = {}
    for file in files:
        target = folder / f"{file.stem}{_SUFFIXES[form]}"
        if sources.setdefault(target, file) != file:
            raise InputError(f"Both {sources[target]} and {file} would be written to {target}. Rename one.")
        if target.exists():
            raise InputError(f"{target} exists already. Delete it, or name another --output-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    return {file: target for target, file in sources.items()}


def _request(flags: Flags) -> dict[str, Any]:
    return {"language": flags.language, "prompt": flags.prompt, "translate": flags.translate}


def _hear(ears: Transcriber, file: Path, flags: Flags) -> Transcript:
    with terminal.progress_bar("Seconds") as progress:

        def show(done: float, total: float | None) -> None:
            if progress:  # a recording that does not state its length gets a bar that is always half full
                progress(math.floor(done), math.ceil(total or 2 * done + 1))

        show(0, None)
        return ears.transcribe(file, on_progress=show, **_request(flags))


def _record(file: Path, heard: Transcript) -> dict[str, Any]:
    return {"file": str(file)} | asdict(heard)


def _as_text(heard: Transcript, form: str) -> str:
    return heard.srt() if form == "srt" else heard.vtt() if form == "vtt" else f"{heard.text}\n"


def _write(target: Path, file: Path, heard: Transcript, form: str) -> None:
    with atomic_write(target) as output:
        output.write(json_line(_record(file, heard)) if form == "json" else _as_text(heard, form).encode())
    terminal.say(f"{target}\n")
