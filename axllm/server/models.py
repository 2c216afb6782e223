"""The server's models, which take turns on a device that cannot hold them all.

The request that has waited longest decides which model is loaded next, and all who wait for that model go together.
To make room, the least recently used idle model is unloaded. If none is idle, the first to end its replies is.
"""

import asyncio
import logging
import math
import re
import threading
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Literal, TypeVar

from axllm.api.embedder import Embedder
from axllm.api.engine import Engine
from axllm.api.llm import LLM
from axllm.api.precompute import read_opening, store_opening
from axllm.api.settings import EMBEDDER_SETTINGS, Settings
from axllm.api.transcriber import TRANSCRIBER_SETTINGS, Transcriber
from axllm.api.trimming import ANY_QUESTION
from axllm.base.errors import AxllmError, CacheError, DeviceError, DeviceMemoryError, InputError
from axllm.base.messages import Message, with_pictures, with_system
from axllm.base.pictures import Picture
from axllm.base.tensors import return_free_memory
from axllm.device.contract import check_build, model_headers
from axllm.model.description import Model, Progress
from axllm.server import metrics
from axllm.server.answers import ApiError, shutting_down
from axllm.vision.reader import input_modalities

M = TypeVar("M", bound=LLM | Embedder | Transcriber)
Kind = Literal["chat", "embedding", "speech"]

# Seconds for which busy models still take new requests while another waits for room. Loads are slow, so requests
# should share them. But without an end, a model that is never idle would keep the others out for ever.
PATIENCE = 5.0

_SETTINGS_OF: dict[type, tuple[str, ...]] = {Embedder: EMBEDDER_SETTINGS, Transcriber: TRANSCRIBER_SETTINGS}
# Clients that are made for OpenAI send these, and some cannot send another.
_OPENAI_SPEECH = re.compile(r"whisper(-1)?|gpt(-4o)?(-mini)?-transcribe[-\d]*", re.IGNORECASE)

log = logging.getLogger(__name__)


class Served:
    """A model that clients can ask for, loaded or not."""

    def __init__(
        self,
        source: str,
        settings: Mapping[str, Any],
        name: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        system: str | None = None,
        pictures: Sequence[Picture] = (),
    ) -> None:
        """This downloads and checks the files, but does not touch the device. `defaults` are requests' options."""
        self.source, self.settings = source, settings
        self.defaults, self.system, self.pictures = dict(defaults or {}), system, pictures
        self.model = model = Settings(**settings).find(source)
        self.name, self.modified = name or model.name, model.folder.stat().st_mtime
        self.replier, self.embedder = Loadable(self, LLM), Loadable(self, Embedder)
        self.transcriber = Loadable(self, Transcriber)
        self.kind: Kind = "speech"
        self.main: Loadable[Any] = self.transcriber  # what it is made for
        self.input_modalities = ["audio"]
        self.adapters: list[str] = []
        self.max_context: int | None = None  # the simulator's is known once it has been opened
        files = [*model.compiled, *model.weights]
        if isinstance(model, Model):
            files += filter(None, [model.embeddings])
            if not model.hears:
                self._describe_text_model(model)
        self.size = sum(path.stat().st_size for path in files)

    def _describe_text_model(self, model: Model) -> None:
        if model.embeds:
            self.kind, self.main = "embedding", self.embedder
        else:
            self.kind, self.main = "chat", self.replier
            self.adapters = [*model.adapters, *(self.settings.get("adapters") or {})]
        layout = check_build(model, model_headers(model), self.settings.get("max_context")) if model.compiled else None
        self.input_modalities = input_modalities(model, layout)
        self.max_context = layout.limit if layout else None

    def refuse_unused(self, flags: Iterable[str]) -> None:
        """Raises for a flag that only another kind of model has a use for."""
        if known := _SETTINGS_OF.get(self.main.kind):
            for flag in sorted(set(flags) - set(known)):
                kind = "an embedding" if self.kind == "embedding" else "a speech"
                raise InputError(f"--{flag.replace('_', '-')} does not apply to {kind} model.")

    @property
    def has_prompt(self) -> bool:
        """Whether its flags give every chat the same opening."""
        return self.kind == "chat" and bool(self.system or self.pictures or self.defaults.get("tools"))

    def with_prompt(self, messages: list[Message]) -> list[Message]:
        return with_system(with_pictures(messages, self.pictures), self.system)

    def check_flags(self, engine: Engine) -> None:
        engine.check(self.defaults)
        for adapter in self.settings.get("adapters") or ():
            engine.check({"adapter": adapter})
        engine.check_pictures(self.pictures)

    def warm(self, engine: Engine, progress: Progress | None) -> None:
        """Read the opening that chats share, from a stored cache or by computing it, so that no client waits for it."""
        if not (self.has_prompt or engine.model.system_prompt):
            return
        options = engine.options(self.defaults)
        if self.system:
            try:
                store_opening(engine, with_system([], self.system), options, pinned=False, progress=progress)
            except CacheError as error:
                log.warning("The next load of %s will compute its system prompt again. %s", self.name, error)
        read_opening(engine, self.with_prompt([ANY_QUESTION]), options, progress)

    @property
    def languages(self) -> list[str]:
        """Those that a speech model knows, without loading it."""
        if isinstance(self.model, Model):
            from axllm.speech.qwen3_asr import LANGUAGES

            return list(LANGUAGES)
        return list(self.model.languages) or ["en"]

    @property
    def loaded(self) -> bool:
        return bool(self.replier.opened or self.embedder.opened or self.transcriber.opened)

    @property
    def device_memory(self) -> int:
        """A speech model's is taken to be the size of its compiled files."""
        both = (self.replier.opened, self.embedder.opened)
        hearing = self.size if self.transcriber.opened and self.transcriber.opened.backend != "sim" else 0
        return hearing + sum(opened.engine.device_memory or 0 for opened in both if opened)


@dataclass(eq=False)
class Loadable(Generic[M]):
    """What is loaded as one. A chat model that also embeds is loaded twice, since an Embedder runs it another way."""

    served: Served
    kind: type[M]
    opened: M | None = None

    def open(self, progress: Progress | None) -> None:
        served = self.served
        known = _SETTINGS_OF.get(self.kind) or served.settings.keys() - {"final_norm"}
        settings = {name: value for name, value in served.settings.items() if name in known}
        with ExitStack() as on_failure:
            opened = self.kind(served.source, **settings, progress=progress)
            on_failure.callback(opened.close)
            if isinstance(opened, LLM):
                served.check_flags(opened.engine)
                served.warm(opened.engine, progress)
            on_failure.pop_all()
        self.opened = opened
        if not isinstance(opened, Transcriber):
            served.max_context = opened.max_context

    def close(self) -> None:
        opened, self.opened = self.opened, None
        if opened:
            opened.close()


@dataclass(eq=False)
class _Request:
    model: Loadable[Any]
    admitted: asyncio.Future[None]
    stopped: threading.Event


class Models:
    """After the start, only the event loop uses it."""

    def __init__(self, served: Sequence[Served], parallel: int, max_queue: int) -> None:
        self.served, self.parallel, self.max_queue = served, parallel, max_queue
        self.take_pictures = any("image" in served.input_modalities for served in self.served)
        self.take_speech = any(served.kind == "speech" for served in self.served)
        names = [name for x in self.served for name in (x.name, *(x.settings.get("adapters") or ()))]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two models are named '{twice}'. Name each model and adapter in --models FILE.")
        self._loaded: list[Loadable[Any]] = []  # least recently used first
        self._requests: list[_Request] = []  # waiting or running, oldest first
        self._admit_until = math.inf  # a time, while a model waits for room
        self._request_ended = asyncio.Event()
        self._turns: asyncio.Task[None] | None = None
        self._stopping = False
        self._loader = ThreadPoolExecutor(1, "axllm-load")
        metrics.IN_FLIGHT.set_function(lambda: len(self._requests))

    def find(self, name: str | None, kind: Kind = "chat") -> Served:
        """A name is only ever compared, so a client cannot name a path. Without one, the first model of its kind."""
        if not (name := self.listed_name(name)):
            return next((served for served in self.served if served.kind == kind), self._first_for_text())
        named = [served for served in self.served if served.name == name]
        return (named or [served for served in self.served if name in served.adapters])[0]

    def _first_for_text(self) -> Served:
        return next((served for served in self.served if served.kind != "speech"), self.served[0])

    def find_speech(self, name: str | None) -> Served:
        if not self.take_speech:
            advice = "Start it with one, such as openai/whisper-tiny."
            raise ApiError(404, f"This server has no speech model. {advice}", "model_not_found", "model")
        is_listed = any(served.name.casefold() == (name or "").casefold() for served in self.served)
        is_alias = not is_listed and _OPENAI_SPEECH.fullmatch(name or "")
        served = self.find(None if is_alias else name, "speech")
        if served.kind != "speech":
            raise ApiError(400, f"{served.name} is not a speech model, so it cannot transcribe.", param="model")
        return served

    def listed_name(self, name: str | None) -> str | None:
        """The model or adapter that a client means. None if it gave no name, or there is only one to choose from."""
        offered = [listed for served in self.served for listed in (served.name, *served.adapters)]
        if not name or len(offered) == 1:
            return None
        for spelled in (str, str.casefold):  # letter case counts only where it tells two names apart
            matches = {listed for listed in offered if spelled(name) in (spelled(listed), f"{spelled(listed)}:latest")}
            if len(matches) == 1:
                return matches.pop()
        raise ApiError(404, f"This server has only {', '.join(offered)}.", "model_not_found", "model")

    def load_at_start(self, progress: Progress | None, every_one: bool) -> None:
        """Before the server starts, so that prompts are read, and a fault in a model or its flags stops the command.

        The first model is loaded last, so that it stays if the device cannot hold them all.
        """
        for served in reversed(self.served):
            if every_one or served.has_prompt or len(self.served) == 1:
                while not self._try_to_open(served.main, progress):
                    self._loaded.pop(0).close()
                self._loaded.append(served.main)

    def _try_to_open(self, model: Loadable[Any], progress: Progress | None) -> bool:
        try:
            model.open(progress)
        except DeviceError:
            if not self._loaded:
                raise
            return False
        except InputError as error:
            raise InputError(f"{model.served.name}: {error}") from error
        return True

    @asynccontextmanager
    async def use(self, model: Loadable[M], stopped: threading.Event) -> AsyncIterator[M]:
        """A place in the queue, and the opened model, for as long as the block lasts.

        `stopped` is set at the block's end, or when the server stops. A cancelled wait leaves nothing behind.
        """
        self._check_running()
        if len(self._requests) >= self.parallel + self.max_queue:
            load = f"{self.parallel} running and {self.max_queue} waiting"
            raise ApiError(429, f"The server is at its limit of requests: {load}. Try again shortly.", "queue_full")
        request = _Request(model, asyncio.get_running_loop().create_future(), stopped)
        self._requests.append(request)
        try:
            self._admit()
            if self._waiting() and (self._turns is None or self._turns.done()):
                self._turns = asyncio.create_task(self._take_turns())
            await request.admitted
            self._loaded.remove(model)
            self._loaded.append(model)
            assert model.opened
            yield model.opened
        finally:
            stopped.set()
            self._requests.remove(request)
            self._request_ended.set()

    async def unload_if_idle(self, served: Served) -> None:
        await asyncio.gather(*[self._unload(model) for model in self._idle() if model.served is served])

    def stop(self) -> None:
        """Refuse new and waiting requests, and end the others within one pass or one file of a load."""
        self._stopping = True
        for request in self._requests:
            request.stopped.set()
        for request in self._waiting():
            request.admitted.set_exception(shutting_down())

    def close(self) -> None:
        self.stop()
        self._loader.shutdown()
        for served in self.served:
            served.replier.close()
            served.embedder.close()
            served.transcriber.close()

    def _waiting(self, model: Loadable[Any] | None = None) -> list[_Request]:
        """For this model, or for any."""
        return [x for x in self._requests if not x.admitted.done() and model in (None, x.model)]

    def _idle(self) -> list[Loadable[Any]]:
        busy = {request.model for request in self._requests if request.admitted.done()}
        return [model for model in self._loaded if model not in busy]

    def _admit(self) -> None:
        for request in self._waiting():
            if request.model in self._loaded and monotonic() < self._admit_until:
                request.admitted.set_result(None)

    async def _take_turns(self) -> None:
        while waiting := self._waiting():
            model = waiting[0].model
            try:
                await self._load(model)
            except Exception as error:  # it is not remembered, so the next request tries again
                if isinstance(error, AxllmError):
                    log.error("%s could not be loaded: %s", model.served.name, error)
                    error = ApiError(500, f"The model could not be loaded. {error}", "model_load_failed")
                for request in self._waiting(model):
                    request.admitted.set_exception(error)
            self._admit()

    async def _load(self, model: Loadable[Any]) -> None:
        """Not every driver tells why a load fails. So the device counts as full, unless sizes show otherwise."""
        deadline = monotonic() + PATIENCE
        while self._waiting(model):
            has_others = bool(self._loaded)
            held_by_others = sum(served.device_memory for served in self.served)
            try:
                await asyncio.wrap_future(self._loader.submit(model.open, self._check_running))
            except DeviceError as error:
                can_never_fit = isinstance(error, DeviceMemoryError) and error.missing > held_by_others
                if can_never_fit or not has_others:
                    raise
                await self._make_room(model, deadline)
            else:
                self._loaded.append(model)
                log.info("Loaded %s.", model.served.name)
                return

    async def _make_room(self, model: Loadable[Any], deadline: float) -> None:
        """Unload one model, unless all who wait for `model` leave first."""
        self._admit_until = deadline
        while self._loaded and self._waiting(model) and not self._idle():
            self._request_ended.clear()
            await self._request_ended.wait()
        self._admit_until = math.inf
        if self._waiting(model) and (idle := self._idle()):
            await self._unload(idle[0])

    def _unload(self, model: Loadable[Any]) -> asyncio.Future[None]:
        """No request gets the model from now on. The future ends when its memory is free."""
        self._loaded.remove(model)
        self._admit()
        log.info("Unloaded %s.", model.served.name)
        closed = asyncio.wrap_future(self._loader.submit(model.close))
        closed.add_done_callback(lambda _: closed.get_loop().call_later(1, return_free_memory))  # once nothing uses it
        return closed

    def _check_running(self, *progress: int) -> None:
        """Also a load's `progress`, since between two files is the only safe place to give it up."""
        if self._stopping:
            raise shutting_down()
