"""The server's models. Each is loaded when it is first asked for, and makes room by unloading the least used."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from axllm.api.llm import LLM
from axllm.api.settings import Settings
from axllm.errors import AxllmError, DeviceError, InputError
from axllm.memory import return_free_memory
from axllm.model.description import Progress
from axllm.server.errors import ApiError, shutting_down
from axllm.server.served import Opened, Served

T = TypeVar("T")
_OF_ONE_MODEL = {"adapters": "--lora", "tokenizer": "--tokenizer", "encoder": "--encoder"}

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Loaded:
    served: Served
    opened: Opened
    users: int = 0
    leaving: bool = False  # it takes no new users, so that it is idle at last


class Models:
    """After the start, only the event loop uses it."""

    def __init__(self, sources: Sequence[str], settings: Mapping[str, Any]) -> None:
        for name, flag in _OF_ONE_MODEL.items():
            if len(sources) > 1 and settings.get(name):
                raise InputError(f"{flag} belongs to one model. Serve that model alone.")
        self.settings = settings
        self.parallel = Settings(**settings).parallel
        self.check: Callable[[LLM], None] = lambda llm: None  # of each chat model, as it is loaded
        self._served = [Served(source, settings) for source in sources]
        self.take_pictures = any("image" in served.input_modalities for served in self._served)
        names = [served.name for served in self._served]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two models are named '{twice}', so clients could not tell them apart. Rename a folder.")
        self._loaded: list[_Loaded] = []  # least recently used first
        self._hopeless: set[tuple[Served, type]] = set()  # they failed on an empty device, so nothing yields to them
        self._changing = asyncio.Lock()  # one load or unload at a time
        self._released = asyncio.Event()
        self._stopping = False
        self._loader = ThreadPoolExecutor(1, "axllm-load")

    def all(self) -> list[Served]:
        return self._served

    def find(self, name: str | None, embedding: bool = False) -> Served:
        """A name is only ever compared, so a client cannot name a path. Without one, the first model of its kind."""
        if not (name := self.listed_name(name)):
            return next((served for served in self._served if served.is_embedding == embedding), self._served[0])
        named = [served for served in self._served if served.name == name]
        return (named or [served for served in self._served if name in served.adapters])[0]

    def listed_name(self, name: str | None) -> str | None:
        """The model or adapter that a client means. None if it gave no name, or there is only one to choose from."""
        offered = [listed for served in self._served for listed in (served.name, *served.adapters)]
        if not name or len(offered) == 1:
            return None
        for spelled in (str, str.casefold):  # letter case counts only where it tells two names apart
            matches = {listed for listed in offered if spelled(name) in (spelled(listed), f"{spelled(listed)}:latest")}
            if len(matches) == 1:
                return matches.pop()
        raise ApiError(404, f"This server has only {', '.join(offered)}.", "model_not_found", "model")

    def load_if_alone(self, progress: Progress | None) -> None:
        """Before the server starts, so that a fault in the model or the flags stops the command."""
        if len(self._served) == 1:
            (served,) = self._served
            self._add(served, served.open(served.kind, progress, self.check))

    @asynccontextmanager
    async def use(self, served: Served, kind: type[Opened]) -> AsyncIterator[Any]:
        """The opened model. It stays loaded for as long as the block lasts."""
        loaded = self._find_loaded(served, kind)
        if loaded is None:
            async with self._changing:
                loaded = self._find_loaded(served, kind) or await self._load(served, kind)
        self._loaded.remove(loaded)
        self._loaded.append(loaded)
        loaded.users += 1
        try:
            yield loaded.opened
        finally:
            loaded.users -= 1
            self._released.set()

    async def unload_if_idle(self, served: Served) -> None:
        async with self._changing:
            for loaded in list(self._loaded):
                if loaded.served is served and not loaded.users:
                    await self._unload(loaded)

    def _find_loaded(self, served: Served, kind: type[Opened]) -> _Loaded | None:
        return next((x for x in self._loaded if x.served is served and type(x.opened) is kind and not x.leaving), None)

    async def _load(self, served: Served, kind: type[Opened]) -> _Loaded:
        """Drivers say too little about their memory, so any failure on a device that holds others counts as full."""
        while True:
            try:
                loaded = await self._in_thread(lambda: self._add(served, served.open(kind, self._go_on, self.check)))
            except DeviceError as error:
                if not self._loaded or (served, kind) in self._hopeless:
                    self._hopeless.add((served, kind))
                    raise _not_loaded(served, error) from error
                await self._unload(min(self._loaded, key=lambda x: x.users > 0))  # the oldest idle one, if any is
            except AxllmError as error:
                raise _not_loaded(served, error) from error
            else:
                self._hopeless.discard((served, kind))
                log.info("Loaded %s.", served.name)
                return loaded

    def _add(self, served: Served, opened: Opened) -> _Loaded:
        served.opened = served.opened | {type(opened): opened}
        loaded = _Loaded(served, opened)
        self._loaded.append(loaded)
        return loaded

    async def _unload(self, loaded: _Loaded) -> None:
        loaded.leaving = True
        while loaded.users:
            self._released.clear()
            await self._released.wait()
        self._loaded.remove(loaded)
        served = loaded.served
        served.opened = {kind: opened for kind, opened in served.opened.items() if opened is not loaded.opened}
        await self._in_thread(loaded.opened.close)
        asyncio.get_running_loop().call_later(1, return_free_memory)  # by then nothing refers to the model
        log.info("Unloaded %s.", served.name)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._loader, function))

    def _go_on(self, done: int, total: int) -> None:
        """Between two files is the only safe place to give up a load."""
        if self._stopping:
            raise shutting_down()

    def stop(self) -> None:
        self._stopping = True

    def close(self) -> None:
        self.stop()
        self._loader.shutdown()
        while self._loaded:
            self._loaded.pop().opened.close()


def _not_loaded(served: Served, error: AxllmError) -> ApiError:
    log.error("%s could not be loaded: %s", served.name, error)
    return ApiError(500, f"The model could not be loaded. {error}", "model_load_failed")
