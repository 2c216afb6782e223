"""Measure a model: fixed lengths, a picture or a data set, and the first token cold against from a stored cache."""

import json
import resource
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from axllm.api.llm import LLM
from axllm.api.pictures import with_pictures
from axllm.api.precompute import store_tokens
from axllm.base.errors import InputError, import_extra
from axllm.base.files import naming_full_disk
from axllm.base.messages import Message, with_system
from axllm.base.pictures import Picture
from axllm.base.results import Reply
from axllm.base.stats import Totals, percentiles
from axllm.cache.store import Store
from axllm.cli.describe import group_tables, versions
from axllm.cli.rows import Row, RowFile
from axllm.device.memory import MIB
from axllm.device.stack import ENCODER, model_name
from axllm.model.description import Progress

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


@dataclass(frozen=True)
class Plan:
    prompt_tokens: tuple[int, ...] = ()  # by default, a few lengths that fit the context
    output_tokens: int = 32
    runs: int = 5
    warmup: int = 1
    concurrency: int = 1
    dataset: RowFile | None = None
    trace: Path | None = None
    plot: Path | None = None

    def __post_init__(self) -> None:
        if min(self.output_tokens, self.runs, self.warmup + 1, *self.prompt_tokens) < 1:
            raise InputError("--prompt-tokens, --output-tokens and --runs must be 1 or more, and --warmup 0 or more.")
        if self.concurrency < 1:
            raise InputError("--concurrency must be 1 or more.")
        if self.dataset and (self.prompt_tokens or self.plot):
            raise InputError("A data set brings its own prompts, so it does not go with --prompt-tokens or --plot.")
        if self.dataset and not any(True for _ in self.dataset.rows()):
            raise InputError(f"{self.dataset.name} has no requests.")
        for path in (self.trace, self.plot):
            if path and not path.absolute().parent.is_dir():
                raise InputError(f"The folder for {path} does not exist.")
        if self.plot:
            import_extra("matplotlib", "plot", "--plot")
            if self.plot.suffix not in (".png", ".svg", ".pdf"):
                raise InputError(f"--plot needs a .png, .svg or .pdf file, not {self.plot}.")


class Bench:
    def __init__(
        self, llm: LLM, plan: Plan, options: Mapping[str, Any], system: str | None, pictures: Sequence[Picture] = ()
    ) -> None:
        self._llm, self._engine = llm, llm.engine
        self._plan, self._options, self._system, self._pictures = plan, options, system, pictures
        self._random = np.random.default_rng(0)

    def run(self, command: str, progress: Progress) -> dict[str, Any]:
        engine, plan = self._engine, self._plan
        report: dict[str, Any] = {
            "model": engine.model.name,
            "backend": engine.backend,
            "device": engine.device,
            "chip": engine.model.chip,
            "groups": group_tables(engine.layout),
            "versions": versions(),
            "command": command,
            "concurrency": plan.concurrency,
            "parallel": engine.parallel,
            "load_time": engine.load_time,
        }
        if plan.dataset:
            report["results"] = [self._dataset(plan.dataset, progress)]
        elif self._pictures:
            report["results"] = [self._describe_pictures(progress)]
        else:
            report["results"] = self._lengths(progress)
        report["peak_host_mib"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        report["peak_device_mib"] = engine.device_memory and round(engine.device_memory / MIB, 1)
        if plan.plot:
            _plot(report, plan.plot)
        return report

    def _lengths(self, progress: Progress) -> list[dict[str, Any]]:
        plan, room = self._plan, self._llm.max_context - self._plan.output_tokens
        lengths = plan.prompt_tokens or [count for count in (32, 128, 512, 1024) if count <= room] or [1]
        if max(lengths) > room:
            raise InputError(
                f"{max(lengths)} prompt and {plan.output_tokens} output tokens do not fit in {self._llm.max_context}."
            )
        results = []
        for done, length in enumerate(lengths):
            progress(done, len(lengths))
            with self._empty_store():
                results.append(self._one_length(length))
        return results

    @contextmanager
    def _empty_store(self) -> Iterator[None]:
        """The user's caches must neither help nor change."""
        with tempfile.TemporaryDirectory() as folder, self._engine.using_store(Store(Path(folder))):
            yield

    def _one_length(self, length: int) -> dict[str, Any]:
        engine, plan = self._engine, self._plan
        prompts = [self._random_ids(length) for _ in range(plan.concurrency)]
        for _ in range(plan.warmup):
            self._cold(prompts, min(plan.output_tokens, 4))
        replies, wall_time = [], 0.0
        for _ in range(plan.runs):
            run, seconds = self._cold(prompts, plan.output_tokens)
            replies += run
            wall_time += seconds
        self._trace(lambda: self._cold(prompts[:1], plan.output_tokens))

        stored = length - min(_QUESTION, length // 2)
        store_tokens(engine, prompts[0][:stored], engine.options(self._options))
        from_store = [self._cold(prompts[:1], 1)[0][0].stats for _ in range(plan.warmup + plan.runs)]
        first = percentiles(from_store[plan.warmup :], ["time_to_first_token"])
        return (
            {"prompt_tokens": length, "output_tokens": plan.output_tokens, "stored_tokens": stored}
            | _summary(replies, wall_time)
            | {"stored_time_to_first_token": first["time_to_first_token"]}
        )

    def _random_ids(self, length: int) -> list[int]:
        vocab = self._engine.vocab
        return self._random.integers(vocab // 8, vocab // 2, length).tolist()

    def _fixed_length(self, max_tokens: int) -> dict[str, Any]:
        # Drafts would measure how much a reply repeats itself, not the device.
        return {"speculate": False, **self._options, "ignore_eos": True, "min_tokens": 0, "max_tokens": max_tokens}

    def _cold(self, prompts: list[list[int]], max_tokens: int) -> tuple[list[Reply], float]:
        """Send the prompts at once, with nothing cached in memory. Returns the replies, and the seconds for all."""
        options = self._fixed_length(max_tokens)
        self._llm.reset()
        began = perf_counter()
        streams = [self._llm.generate(ids, stream=True, **options) for ids in prompts]
        self._engine.start(streams)
        return [stream.result() for stream in streams], perf_counter() - began

    def _dataset(self, dataset: RowFile, progress: Progress) -> dict[str, Any]:
        rows = list(dataset.rows())
        progress(0, len(rows))
        self._forget(self._send_rows(rows[: self._plan.warmup]))
        began = perf_counter()
        replies = self._send_rows(rows, progress)
        summary = _summary(replies, perf_counter() - began)
        self._forget(replies)
        self._trace(lambda: self._send_rows(rows[:1]))
        return _median_lengths(replies) | summary

    def _describe_pictures(self, progress: Progress) -> dict[str, Any]:
        """The same question in every run, with nothing remembered of the run before."""
        plan = self._plan
        messages = with_pictures(with_system([Message("user", _PICTURE_QUESTION)], self._system), self._pictures)
        options = self._fixed_length(plan.output_tokens)
        replies, seconds = [], []
        with self._empty_store():
            for done in range(plan.warmup + plan.runs):
                progress(done, plan.warmup + plan.runs)
                began = perf_counter()
                replies.append(self._llm.chat(messages, stream=False, **options))
                seconds.append(perf_counter() - began)
                self._forget(replies)
            self._trace(lambda: self._llm.chat(messages, **options))
        return _median_lengths(replies) | _summary(replies[plan.warmup :], sum(seconds[plan.warmup :]))

    def _forget(self, replies: list[Reply]) -> None:
        """Drop what these replies left in memory."""
        self._llm.reset()
        if any(reply.stats.encoder_time for reply in replies):
            self._engine.requests.prompts.forget_pictures()

    def _send_rows(self, rows: list[Row], progress: Progress | None = None) -> list[Reply]:
        """Each client sends the next row as soon as it has its reply."""
        give_up = threading.Event()
        options = {"max_tokens": self._plan.output_tokens, **self._options, "cancel": give_up}

        def ask(row: Row) -> Reply:
            try:
                return row.stream(self._llm, options, self._system, raw=False, pictures=self._pictures).result()
            except InputError as error:
                raise InputError(f"Line {row.line} of the data set: {error}") from error

        replies: list[Reply] = []
        clients = ThreadPoolExecutor(self._plan.concurrency)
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
        path = self._plan.trace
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
        self._plan = replace(self._plan, trace=None)


def _median_lengths(replies: list[Reply]) -> dict[str, float]:
    return {
        "prompt_tokens": median(reply.usage.prompt_tokens for reply in replies),
        "output_tokens": median(reply.usage.completion_tokens for reply in replies),
    }


def _summary(replies: list[Reply], wall_time: float) -> dict[str, Any]:
    totals = Totals()
    for reply in replies:
        totals.add(reply.usage, reply.stats)
    return percentiles([reply.stats for reply in replies], _METRICS) | {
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
