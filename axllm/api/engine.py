"""A loaded model, and the few verbs by which the library, the commands and the server use it.

A reply is `options`, then `prepare_chat` or `prepare_text`, then `submit`. `run` waits for any other task.
The modules for text and pictures are imported late: another thread does that while the device loads its files.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Self

from axllm.api.settings import PathLike, Settings
from axllm.api.stream import Stream, run_together
from axllm.base.errors import AxllmError, DeviceError, InputError, ModelError
from axllm.base.files import user_path
from axllm.base.messages import Message
from axllm.base.options import Options, check_options
from axllm.base.pictures import Picture
from axllm.base.results import Reply
from axllm.cache.disk import DiskCache
from axllm.cache.file import Entry
from axllm.cache.identity import Identifier
from axllm.cache.kv import KVCache
from axllm.cache.store import Store, named_directory, open_store
from axllm.device.contract import may_hold_norm
from axllm.device.drivers.process import release_postponed
from axllm.device.layout import OutputHead
from axllm.device.memory import MIB
from axllm.device.stack import Shortcut, Stack
from axllm.model.description import Model, Progress
from axllm.model.embeddings import open_embeddings
from axllm.model.folder import check_last_token_pooling
from axllm.runtime.backends import computed_by, open_stack
from axllm.runtime.checks import check_at_load, kind_checks, take_sound_shortcuts
from axllm.runtime.logits import settle_soft_cap
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Prompt
from axllm.scheduler.scheduler import Scheduler, Worker
from axllm.scheduler.task import AnyTask, FunctionCall, Progressed, Request, Task, WorkAhead

if TYPE_CHECKING:
    from axllm.api.conversation import Turn
    from axllm.chat.template import ChatTemplate
    from axllm.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")

log = logging.getLogger(__name__)
logging.getLogger("axllm").addHandler(logging.NullHandler())  # silent until the application sets up logging


class Engine:
    """Loads the parts of a model, checks them against each other, and starts the thread that runs it."""

    def __init__(self, name: PathLike | Model, settings: Settings, embeds: bool | None = False) -> None:
        """With `embeds`, the model gives hidden rows for an `Embedder`, and no logits. With None, its files decide."""
        began, today = perf_counter(), settings.today()
        if embeds is False and not settings.final_norm:
            raise InputError("final_norm=False (--no-final-norm) is only for embeddings.")
        wants_speech = None if embeds is None else False
        found = name if isinstance(name, Model) else settings.locate(name, wants_speech)
        self.model = model = _for_use(found, embeds)
        identifier = Identifier(model, computed_by(model, settings.weights))
        self.parallel = settings.parallel
        self.defaults = _default_options(model)
        self.adapters: dict[str, list[Path] | Path] = {**model.adapters}
        self.adapters |= {key: user_path(path) for key, path in (settings.adapters or {}).items()}
        self._callbacks = threading.local()
        progress = settings.progress or (lambda done, total: None)
        text = _in_background(lambda: _load_text_parts(model, today, settings.trust_remote_code))
        stack = _load_stack(model, settings, progress, text)
        try:
            self.tokenizer, self.template, stop_ids = text.result()
            from axllm.api.requests import RequestBuilder
            from axllm.vision.reader import input_modalities

            self.reply_format = self.template.output.reply_format
            self.layout, self.backend, self.device = stack.layout, stack.backend, stack.device
            self.input_modalities = input_modalities(model, stack.layout)
            self.runner = self._open_runner(stack, int(settings.snapshot_memory * MIB))
            self.stop_ids = sorted(token for token in stop_ids if 0 <= token < self.runner.vocab)
            store = open_store(settings.cache_dir)
            is_named = bool(named_directory(settings.cache_dir))
            self.disk = DiskCache(stack, model.name, identifier, store, is_named)
            self.requests = RequestBuilder(
                model, self.tokenizer, self.template, self.stop_ids, self.runner, self.adapters, self.disk.spelling
            )
            self.cache = KVCache(self.runner, self.disk, int(settings.cache_memory * MIB))
            is_untried = stack.needs_check or (model.compiled and kind_checks(stack.layout))
            with release_postponed():
                self.runner.soft_cap = settle_soft_cap(model, stack, self.runner.embeddings)
                if is_untried and not settings.skip_check:
                    self.check_device()
            progress(stack.layout.layers + 1, stack.layout.layers + 1)
            self.scheduler = Scheduler(self.runner, self.cache, self.parallel)
            self.worker = Worker(self.scheduler, stack.close)
            weakref.finalize(self, self.worker.close)  # first, in case of Ctrl-C. It also runs at exit.
            self.worker.start()
        except BaseException:
            stack.close()
            raise
        self.load_time = perf_counter() - began

    def _open_runner(self, stack: Stack, snapshot_bytes: int) -> Runner:
        layout, tokenizer = stack.layout, self.tokenizer
        embeddings = open_embeddings(self.model, layout.hidden, layout.logit_count, layout.per_layer_width)
        rows = len(embeddings)
        # Compilers pad the vocabulary a little, and some added tokens have no row.
        if tokenizer.base_size > rows or rows - tokenizer.size > max(1024, rows // 20):
            raise ModelError(
                f"The tokenizer {self.model.tokenizer} has {tokenizer.size} tokens, but the model has {rows}: "
                "it is another model's. Point --tokenizer at this model's original checkpoint."
            )
        if layout.head is OutputHead.BEST_TOKEN:  # it can only be greedy, and refuses a request to sample
            self.defaults = {key: value for key, value in self.defaults.items() if key == "enable_thinking"}
            self.defaults["temperature"] = 0.0
        return Runner(stack, embeddings, min(rows, tokenizer.size), snapshot_bytes)

    @property
    def vocab(self) -> int:
        return self.runner.vocab

    @property
    def device_memory(self) -> int | None:
        """The bytes of the models and buffers that are loaded, if there is a device."""
        return self.runner.stack.device_memory

    @property
    def store(self) -> Store:
        """The folder of stored prompt caches."""
        return self.disk.store

    def why_miss(self, entry: Entry) -> str | None:
        """Why requests with the default adapter cannot use a stored cache, if they cannot."""
        return self.disk.why_miss(entry, self.requests.adapter(None))

    @contextmanager
    def using_store(self, store: Store) -> Iterator[None]:
        """Read and write prompt caches in another folder. Use it while no request runs."""
        usual, self.disk.store = self.disk.store, store
        try:
            yield
        finally:
            self.disk.store = usual

    @contextmanager
    def tracing(self) -> Iterator[list[tuple[int, int, float, float]]]:
        """Record each call of a model as (layer, rows, start, end). Use it while no other request runs."""
        self.runner.stack.trace = []
        try:
            yield self.runner.stack.trace
        finally:
            self.runner.stack.trace = None

    def sample_ids(self, count: int) -> list[int]:
        """Ordinary text, for checks and benchmarks."""
        ids = self.tokenizer.encode("The old ferry crosses the river at nine, and waits there for two hours. ")
        return [ids[index % len(ids)] % self.runner.vocab for index in range(count)]

    def check_device(self) -> dict[Shortcut, str]:
        """Raises unless prefill and decode agree, if need be on a slower route. The cache must be empty.

        Returns why a faster route that was tried is not used.
        """
        stack, warnings = self.runner.stack, []
        refused = take_sound_shortcuts(self.runner, self.sample_ids(2))
        while problem := check_at_load(self.runner, self.sample_ids(4)):
            if not (warning := stack.fall_back(problem.fault)):
                raise DeviceError(
                    f"Prefill and decode do not agree on this device. {problem.text}\n"
                    "Try --backend axengine, run 'axllm doctor MODEL', or pass --skip-check (skip_check=True)."
                )
            warnings.append(warning)
            stack.zero_rows()
        for warning in warnings:
            log.warning("%s", warning)
        return refused

    def options(self, given: Mapping[str, Any]) -> Options:
        """A caller's options over the model's defaults. Nothing checks them again."""
        options = check_options(given, self.defaults)
        if options.tools:
            from axllm.grammar.limits import check_offered

            check_offered(options.tools)
        if any(token >= self.vocab for token in options.logit_bias):
            raise InputError(f"logit_bias has a token id past the vocabulary of {self.vocab}.")
        if self.layout.head is OutputHead.BEST_TOKEN and options.needs_logits:
            raise InputError(
                "This build was compiled with --post_topk and gives no logits, so it is greedy only: "
                "no sampling, penalties, logprobs, n or schemas."
            )
        if given.get("enable_thinking") is False:  # some templates have no switch, and always open a thought
            options = replace(options, thinking_budget=0)
        return options

    def check(self, given: Mapping[str, Any]) -> None:
        """For options that many requests will share: a bad adapter or schema fails now, and not in each."""
        self.requests.check(self.options(given))

    def check_pictures(self, pictures: Sequence[Picture]) -> None:
        """Raises if the model takes no pictures, or not so many. No question need be typed or sent to learn that."""
        if pictures:
            self.requests.render([Message("user", tuple(pictures))], self.options({}))

    def prepare_chat(self, messages: list[Message], options: Options, *, rather_whole: bool = False) -> Request:
        """Render a chat, in the caller's thread. Whatever is wrong with a request raises here."""
        return self._prepare(lambda: self.requests.chat(messages, options, rather_whole=rather_whole))

    def prepare_text(self, prompt: object, options: Options) -> Request:
        """As `prepare_chat`, for text, token ids or embedding rows that go to the model as they are."""
        return self._prepare(lambda: self.requests.raw(prompt, options))

    def _prepare(self, build: Callable[[], Request]) -> Request:
        began = perf_counter()
        self.worker.check_usable()
        request = build()
        self.disk.prepare(request.prompt.keys, request.adapter, explain=True)
        request.setup_time = perf_counter() - began
        return request

    def submit(
        self,
        request: Request,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        waited: float = 0.0,
        turn: "Turn | None" = None,
    ) -> Stream:
        """The reply, which begins when it is first read. `waited` is the seconds it has spent in a caller's queue."""
        return Stream(self, request, progress, cancel, waited, turn)

    def complete(self, prompt: Prompt, given: Mapping[str, Any], is_unwanted: Callable[[], bool]) -> Reply:
        """The whole reply to a prompt that is ready. It is cancelled at the next token once it `is_unwanted`."""
        with self.submit(self.prepare_text(prompt, self.options(given))) as stream:
            for _ in stream:
                if is_unwanted():
                    stream.cancel()
            return stream.result()

    def start(self, streams: Sequence[Stream]) -> None:
        """Have new streams begin in the same pass, and run to their end unread. Collect each with `result`."""
        run_together(self, streams)

    def prefill(
        self, messages: list[Message], options: Options, progress: Progress | None, cancel: threading.Event | None
    ) -> int:
        """Read the part of a chat that stays as it is while its last message grows. Returns its tokens."""
        if not (request := self.requests.ahead(messages, options)):
            return 0
        task = WorkAhead(request.prompt, request.adapter)
        task.cancel_event = cancel
        return self.run(task, progress)

    def prepare_ahead(self, messages: list[Message], options: Options) -> WorkAhead | None:
        """A `prefill` to `enqueue`, which nobody waits for. If it fails, the prompt is read when it comes."""
        self.worker.check_usable()
        if not (request := self.requests.ahead(messages, options)):
            return None
        # A recurrent state must outlast the requests of others.
        prompt = replace(request.prompt, checkpoints=(*request.prompt.checkpoints, len(request.prompt)))
        self.disk.prepare(prompt.keys, request.adapter)
        return WorkAhead(prompt, request.adapter)

    def enqueue(self, tasks: Sequence[AnyTask]) -> None:
        if getattr(self._callbacks, "running", False):
            raise AxllmError("This model is busy with the request that made this callback. Call it afterwards.")
        self.worker.submit(tasks)

    def show_progress(self, task: AnyTask, event: Progressed, progress: Progress | None) -> None:
        """In the caller's thread. The task waits for it, so that it can still cancel the next pass."""
        try:
            self._callbacks.running = True
            if progress:
                progress(*event)
        finally:
            self._callbacks.running = False
        task.progress_seen += 1
        self.worker.wake()

    def run(self, task: Task[T], progress: Progress | None = None) -> T:
        """Wait for a task's result."""
        task.wants_progress = progress is not None
        for sequence in () if task.reads_once else task.sequences:
            self.disk.prepare(sequence.prompt.keys, task.adapter)
        try:
            self.enqueue([task])
            while isinstance(event := task.events.get(), Progressed):
                self.show_progress(task, event, progress)
                self.worker.refuse_forked_child()  # the callback may have forked
        except BaseException:
            task.cancel_requested = True
            self.worker.wake()
            raise
        if event.error:
            raise event.error
        return task.result

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between two passes, in the thread that owns the device and the caches."""
        return self.run(FunctionCall(function))

    def close(self) -> None:
        self.worker.close()


def _in_background(function: Callable[[], T]) -> Future[T]:
    """For work that needs no undoing. Unlike an executor's, this thread does not hold up the exit after Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="axllm-load", daemon=True).start()
    return future


def _for_use(model: Model, embeds: bool | None) -> Model:
    """An embedder loads a post model only for its norm, and an image encoder only if it was trained with one."""
    if embeds or (embeds is None and model.embeds):
        check_last_token_pooling(model)
        vision = model.vision if model.embeds_pictures else None
        return replace(model, embeds=True, vision=vision, post=model.post if may_hold_norm(model) else None)
    if model.embeds:
        raise ModelError(f"{model.name} is an embedding model, so it cannot reply. Use Embedder, or 'axllm embed'.")
    return model


def _load_text_parts(
    model: Model, today: date | None, trust_remote_code: bool
) -> "tuple[Tokenizer, ChatTemplate, set[int]]":
    """Probing the template also compiles it, so the first request does not wait for that."""
    from axllm.chat.loading import load_text
    from axllm.vision.reader import family_of

    import_module("axllm.api.requests")  # for the engine, afterwards
    reserved = family.reserved if (family := family_of(model)) else ()
    tokenizer, template, stop_ids = load_text(model, today, trust_remote_code, reserved)
    return tokenizer, template, stop_ids | template.output.turn_ends


def _load_stack(model: Model, settings: Settings, progress: Progress, text: Future[Any]) -> Stack:
    """Stops at the next file if the tokenizer fails meanwhile. If both fail, the error is always the tokenizer's."""

    def before_each_file(done: int, total: int) -> None:
        if text.done():
            text.result()
        progress(done, total)

    try:
        return open_stack(
            model,
            settings.backend,
            devices=settings.cards(model),
            max_context=settings.max_context,
            device_memory=settings.device_memory,
            groups=settings.groups,
            weights=settings.weights,
            progress=before_each_file,
        )
    except Exception:  # Ctrl-C does not wait
        text.result()
        raise


def _default_options(model: Model) -> dict[str, Any]:
    defaults = model.sampling | ({} if model.thinking is None else {"enable_thinking": model.thinking})
    try:
        check_options({}, defaults)
    except InputError as error:
        raise ModelError(f"The sampling settings in {model.folder} are wrong: {error}") from error
    return defaults


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"tokenize takes a string, not {text!r:.40}.")


def check_callbacks(progress: Any, cancel: Any) -> None:
    if not (progress is None or callable(progress)) or not (cancel is None or hasattr(cancel, "is_set")):
        raise InputError("progress must be a function of (done, total), and cancel a threading.Event.")


def split_callbacks(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Progress | None, threading.Event | None]:
    """A call's options, its `progress` and its `cancel`."""
    options = dict(keywords)
    progress, cancel = options.pop("progress", None), options.pop("cancel", None)
    check_callbacks(progress, cancel)
    return options, progress, cancel


class LoadedModel:
    """What `LLM` and `Embedder` have in common."""

    engine: Engine  # for axllm's own commands and server

    @property
    def name(self) -> str:
        return self.engine.model.name

    @property
    def backend(self) -> str:
        return self.engine.backend

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its reply, or a text to embed, can have."""
        return self.engine.layout.limit

    def detokenize(self, ids: Sequence[int]) -> str:
        from axllm.api.requests import are_token_ids

        tokenizer = self.engine.tokenizer
        if not are_token_ids(ids):
            raise InputError("detokenize takes a list of token ids.")
        for token in ids:
            if not 0 <= token < tokenizer.size:
                raise InputError(f"The token id {token} is outside the vocabulary of {tokenizer.size}.")
        return tokenizer.decode([int(token) for token in ids])

    def close(self) -> None:
        """Release the device. Harmless when repeated."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
