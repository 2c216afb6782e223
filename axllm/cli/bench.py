"""`axllm bench`: measure prompts of fixed lengths, a question about a picture, or a data set."""

import json
import resource
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from axllm.api.llm import LLM
from axllm.api.precompute import store_tokens
from axllm.api.settings import Settings
from axllm.api.transcriber import TRANSCRIBER_SETTINGS, Transcriber
from axllm.base.errors import InputError, import_extra
from axllm.base.files import naming_full_disk
from axllm.base.results import Reply
from axllm.base.stats import Totals, percentiles
from axllm.cache.store import Store
from axllm.cli import terminal
from axllm.cli.describe import describe_groups, group_tables, versions
from axllm.cli.flags import Flags, Prompting
from axllm.cli.rows import Row, RowFile
from axllm.device.memory import MIB
from axllm.device.stack import ENCODER, model_name
from axllm.model.description import Model, Progress

_METRICS = (
    "queue_time",
    "time_to_first_token",
    "time_per_output_token",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "tokens_per_second",
    "tokens_per_pass",
    "device_time",
    "host_time",
    "encoder_time",
)
_PICTURE_QUESTION = "Describe what you see."
_QUESTION = 16  # tokens of a prompt that are new when the rest is stored


def bench(flags: Flags) -> None:
    if flags.audio:
        _bench_speech(flags)
        return
    prompting = flags.prompting()
    _check_flags(flags, prompting)
    rows = list(RowFile(flags.dataset, flags.encoding).rows()) if flags.dataset else []
    if flags.dataset and not rows:
        raise InputError(f"{flags.dataset} has no requests.")
    with terminal.progress_bar("Files") as progress:
        model = Settings(**flags.settings(), progress=progress).find(flags.model)
    if not isinstance(model, Model) or model.hears:
        raise InputError(f"{model.name} is a speech model, so it is measured on a recording. Add --audio FILE.")
    with flags.load(prompting.pictures) as llm, terminal.progress_bar("Measuring") as progress:
        report = Bench(llm, flags, prompting, progress or (lambda done, total: None)).run(rows)
    if flags.plot:
        _plot(report, flags.plot)
    if flags.json:
        terminal.print_json(report)
    else:
        _print_report(report)


def _bench_speech(flags: Flags) -> None:
    """The time to transcribe one recording, with the decoding of its file."""
    if others := flags.given() - {"model", "audio", "runs", "warmup", "json", *TRANSCRIBER_SETTINGS}:
        raise InputError(f"--audio measures a speech model, which takes no --{min(others).replace('_', '-')}.")
    began, seconds = perf_counter(), []
    with flags.open_model(Transcriber) as ears, terminal.progress_bar("Measuring") as progress:
        report: dict[str, Any] = {"model": ears.name, "backend": ears.backend, "load_time": perf_counter() - began}
        for done in range(flags.warmup + flags.runs):
            if progress:
                progress(done, flags.warmup + flags.runs)
            began = perf_counter()
            heard = ears.transcribe(flags.audio)
            seconds.append(perf_counter() - began)
            if not heard.text:
                raise InputError(f"No speech was heard in {flags.audio}, so there is nothing to measure.")
    taken = median(seconds[flags.warmup :])
    report |= {"duration": heard.duration, "transcription_time": taken, "real_time_factor": taken / heard.duration}
    report |= {"peak_host_mib": _peak_host_mib(), "versions": versions(), "command": _command()}
    if flags.json:
        terminal.print_json(report)
        return
    facts = {
        "model": report["model"],
        "backend": report["backend"],
        "command": report["command"],
        "load": f"{report['load_time']:.2f} s",
        "peak memory": f"host {report['peak_host_mib']} MiB",
        "recording": f"{heard.duration:.1f} s",
        "transcription": f"{taken:.2f} s, the median of {flags.runs}",
        "real-time factor": f"{report['real_time_factor']:.3f}",
    }
    terminal.print_table(("", ""), facts.items())


def _command() -> str:
    return shlex.join(["axllm", *sys.argv[1:]])


def _peak_host_mib() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def _check_flags(flags: Flags, prompting: Prompting) -> None:
    """Also settles `prompt_tokens`, as a list of numbers, and `output_tokens`."""
    lengths = flags.prompt_tokens.replace(",", " ").split()
    if not all(length.isdecimal() and int(length) for length in lengths):
        raise InputError(f"--prompt-tokens takes numbers of 1 or more, as in 128,512, not '{flags.prompt_tokens}'.")
    flags.prompt_tokens = list(map(int, lengths))
    flags.output_tokens = flags.max_tokens or flags.output_tokens
    if flags.dataset and (lengths or flags.plot):
        raise InputError("A data set brings its own prompts, so it does not go with --prompt-tokens or --plot.")
    if prompting.pictures and not flags.dataset and (lengths or flags.plot or flags.concurrency > 1):
        raise InputError("--image measures one question, so it takes no --prompt-tokens, --plot or --concurrency.")
    if prompting.system is not None and not (flags.dataset or prompting.pictures):
        raise InputError("Prompts of fixed length are random tokens, so a system prompt needs --dataset or --image.")
    for path in (flags.trace, flags.plot):
        if path and not path.absolute().parent.is_dir():
            raise InputError(f"The folder for {path} does not exist.")
    if flags.plot:
        import_extra("matplotlib", "plot", "--plot")
        if flags.plot.suffix not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot needs a .png, .svg or .pdf file, not {flags.plot}.")


class Bench:
    def __init__(self, llm: LLM, flags: Flags, prompting: Prompting, progress: Progress) -> None:
        self._llm, self._engine = llm, llm.engine
        self._flags, self._prompting, self._progress = flags, prompting, progress
        self._trace_path: Path | None = flags.trace  # until it is written
        self._random = np.random.default_rng(0)

    def run(self, dataset: list[Row]) -> dict[str, Any]:
        engine, flags = self._engine, self._flags
        report: dict[str, Any] = {
            "model": engine.model.name,
            "backend": engine.backend,
            "device": engine.device,
            "chip": engine.model.chip,
            "groups": group_tables(engine.layout),
            "versions": versions(),
            "command": _command(),
            "concurrency": flags.concurrency,
            "parallel": engine.parallel,
            "load_time": engine.load_time,
        }
        if dataset:
            report["results"] = [self._dataset(dataset)]
        else:  # the user's caches must neither help nor change
            with tempfile.TemporaryDirectory() as folder, engine.using_store(Store(Path(folder))):
                report["results"] = [self._describe_pictures()] if self._prompting.pictures else self._lengths()
        report["peak_host_mib"] = _peak_host_mib()
        report["peak_device_mib"] = engine.device_memory and round(engine.device_memory / MIB, 1)
        return report

    def _lengths(self) -> list[dict[str, Any]]:
        flags, room = self._flags, self._llm.max_context - self._flags.output_tokens
        lengths = flags.prompt_tokens or [count for count in (32, 128, 512, 1024) if count <= room] or [1]
        if max(lengths) > room:
            raise InputError(
                f"{max(lengths)} prompt and {flags.output_tokens} output tokens do not fit in {self._llm.max_context}."
            )
        results = []
        for done, length in enumerate(lengths):
            self._progress(done, len(lengths))
            results.append(self._one_length(length))
        return results

    def _one_length(self, length: int) -> dict[str, Any]:
        engine, flags = self._engine, self._flags
        prompts = self._random.integers(engine.vocab // 8, engine.vocab // 2, (flags.concurrency, length)).tolist()
        for _ in range(flags.warmup):
            self._cold(prompts, min(flags.output_tokens, 4))
        replies, wall_time = [], 0.0
        for _ in range(flags.runs):
            run, seconds = self._cold(prompts, flags.output_tokens)
            replies += run
            wall_time += seconds
        self._trace(lambda: self._cold(prompts[:1], flags.output_tokens))

        stored = length - min(_QUESTION, length // 2)
        store_tokens(engine, prompts[0][:stored], engine.options(self._prompting.options))
        from_store = [self._cold(prompts[:1], 1)[0][0].stats for _ in range(flags.warmup + flags.runs)]
        first = percentiles(from_store[flags.warmup :], ["time_to_first_token"])
        for path in engine.store.cache_files():  # the next length starts cold too
            path.unlink()
        with_store = {"stored_tokens": stored, "stored_time_to_first_token": first["time_to_first_token"]}
        lengths = {"prompt_tokens": length, "output_tokens": flags.output_tokens}
        return _summary(replies, wall_time) | lengths | with_store

    def _fixed_length(self, max_tokens: int) -> dict[str, Any]:
        # Drafts would measure how much a reply repeats itself, not the device.
        fixed = {"ignore_eos": True, "min_tokens": 0, "max_tokens": max_tokens}
        return {"speculate": False} | self._prompting.options | fixed

    def _cold(self, prompts: list[list[int]], max_tokens: int) -> tuple[list[Reply], float]:
        """Send the prompts at once, with nothing cached in memory. Returns the replies, and the seconds for all."""
        engine, options = self._engine, self._engine.options(self._fixed_length(max_tokens))
        self._llm.reset()
        began = perf_counter()
        streams = [engine.submit(engine.prepare_text(ids, options)) for ids in prompts]
        engine.start(streams)
        return [stream.result() for stream in streams], perf_counter() - began

    def _dataset(self, rows: list[Row]) -> dict[str, Any]:
        self._progress(0, len(rows))
        self._forget(self._send_rows(rows[: self._flags.warmup]))
        began = perf_counter()
        replies = self._send_rows(rows, self._progress)
        summary = _summary(replies, perf_counter() - began)
        self._forget(replies)
        self._trace(lambda: self._send_rows(rows[:1]))
        return summary

    def _describe_pictures(self) -> dict[str, Any]:
        """The same question in every run, with nothing remembered of the run before."""
        flags = self._flags
        prompting = replace(self._prompting, options=self._fixed_length(flags.output_tokens))

        def ask() -> Reply:
            return self._engine.submit(prompting.prepare(self._engine, _PICTURE_QUESTION)).result()

        replies, seconds = [], []
        for done in range(flags.warmup + flags.runs):
            self._progress(done, flags.warmup + flags.runs)
            began = perf_counter()
            replies.append(ask())
            seconds.append(perf_counter() - began)
            self._forget(replies)
        self._trace(ask)
        return _summary(replies[flags.warmup :], sum(seconds[flags.warmup :]))

    def _forget(self, replies: list[Reply]) -> None:
        """Drop what these replies left in memory."""
        self._llm.reset()
        if any(reply.stats.encoder_time for reply in replies):
            self._engine.requests.forget_pictures()

    def _send_rows(self, rows: list[Row], progress: Progress | None = None) -> list[Reply]:
        """Each client sends the next row as soon as it has its reply."""
        give_up = threading.Event()
        options = {"max_tokens": self._flags.output_tokens} | self._prompting.options
        prompting = replace(self._prompting, options=options)

        def ask(row: Row) -> Reply:
            try:
                return self._engine.submit(row.prepare(self._engine, prompting), cancel=give_up).result()
            except InputError as error:
                raise InputError(f"Line {row.line} of the data set: {error}") from error

        replies: list[Reply] = []
        clients = ThreadPoolExecutor(self._flags.concurrency)
        try:
            for reply in clients.map(ask, rows):
                replies.append(reply)
                if progress:
                    progress(len(replies), len(rows))
        finally:
            give_up.set()
            clients.shutdown(cancel_futures=True)
        return replies

    def _trace(self, request: Callable[[], object]) -> None:
        """One more request, the first of its kind, as a timeline in Chrome's trace format."""
        path, self._trace_path = self._trace_path, None
        if not path:
            return
        with self._engine.tracing() as calls:
            request()
        events = [
            {
                "name": model_name(layer).removeprefix("the "),
                "cat": "encoder" if layer == ENCODER else "prefill" if rows > 1 else "decode",
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": 1e6 * (start - calls[0][2]),
                "dur": 1e6 * (end - start),
                "args": {"rows": rows},
            }
            for layer, rows, start, end in calls
        ]
        with naming_full_disk(path):
            path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _summary(replies: list[Reply], wall_time: float) -> dict[str, Any]:
    totals = Totals()
    for reply in replies:
        totals.add(reply.usage, reply.stats)
    return percentiles([reply.stats for reply in replies], _METRICS) | {
        "prompt_tokens": median(reply.usage.prompt_tokens for reply in replies),
        "output_tokens": median(reply.usage.completion_tokens for reply in replies),
        "totals": dict(totals.sums),
        "wall_time": wall_time,
        "total_tokens_per_second": totals.sums["completion_tokens"] / wall_time,
    }


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), dpi=120, layout="constrained")
    axes, results = figure.subplots(), sorted(report["results"], key=lambda result: result["prompt_tokens"])
    labels = {
        "time_to_first_token": "cold",
        "stored_time_to_first_token": f"stored cache, up to {_QUESTION} new tokens",
    }
    for key, label in labels.items():
        axes.plot([x["prompt_tokens"] for x in results], [1000 * x[key]["median"] for x in results], "o-", label=label)
    axes.set(xlabel="prompt tokens", ylabel="time to first token (ms, median)", xlim=(0, None), ylim=(0, None))
    axes.set_title(f"{report['model']}\n{report['device']}", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with naming_full_disk(path):
        figure.savefig(path)


def _print_report(report: dict[str, Any]) -> None:
    device = f", device {report['peak_device_mib']} MiB" if report["peak_device_mib"] else ""
    facts = {
        "model": report["model"],
        "backend": f"{report['backend']} on {report['device']}",
        "chip family": report["chip"] or ("none" if report["backend"] == "sim" else "unknown"),
        "groups": describe_groups(report["groups"]),
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "command": report["command"],
        "load": f"{report['load_time']:.2f} s",
        "peak memory": f"host {report['peak_host_mib']} MiB{device}",
    }
    if report["concurrency"] > 1:
        facts["clients"] = f"{report['concurrency']}, with --parallel {report['parallel']}"
    terminal.print_table(("", ""), facts.items())
    columns = {  # heading: (metric, statistic, factor)
        "first token\nms": ("time_to_first_token", "median", 1000),
        "\np90": ("time_to_first_token", "p90", 1000),
        "stored\nms": ("stored_time_to_first_token", "median", 1000),
        "per token\nms": ("time_per_output_token", "median", 1000),
        "\np90 ": ("time_per_output_token", "p90", 1000),
        "prefill\ntokens/s": ("prefill_tokens_per_second", "median", 1),
        "decode\ntokens/s": ("decode_tokens_per_second", "median", 1),
        "host\nms": ("host_time", "median", 1000),
    }
    if any(result["totals"]["encoder_time"] for result in report["results"]):
        columns["encoder\nms"] = ("encoder_time", "median", 1000)
    rows = (
        [x["prompt_tokens"], x["output_tokens"]]
        + [f"{factor * x[metric][which]:.1f}" if metric in x else "" for metric, which, factor in columns.values()]
        for x in report["results"]
    )
    terminal.say("\n")
    terminal.print_table(("prompt\ntokens", "reply\ntokens", *columns), rows)
    if report["concurrency"] > 1:
        terminal.say("\n")
        headings = ("prompt\ntokens", "queue\nms", "\np90", "all clients\ntokens/s")
        terminal.print_table(headings, map(_queue_row, report["results"]))


def _queue_row(result: dict[str, Any]) -> list[Any]:
    waits = [f"{1000 * result['queue_time'][which]:.1f}" for which in ("median", "p90")]
    return [result["prompt_tokens"], *waits, f"{result['total_tokens_per_second']:.1f}"]
