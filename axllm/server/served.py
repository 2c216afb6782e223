"""One model that the server offers: what its files tell, and opening it."""

from collections.abc import Callable, Mapping
from typing import Any

from axllm.api.embedder import Embedder
from axllm.api.llm import LLM
from axllm.api.loaded import engine_of
from axllm.api.settings import EMBEDDER_SETTINGS, Settings
from axllm.backends.headers import check_build, model_headers
from axllm.model.description import Progress
from axllm.vision.reader import input_modalities

Opened = LLM | Embedder


class Served:
    """A chat model that is also asked for embeddings is opened twice, since an Embedder runs it another way."""

    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        """This downloads and checks the files, but does not touch the device."""
        self._source, self._settings = source, settings
        self.model = model = Settings(**settings).locate(source)
        self.name, self.is_embedding = model.name, model.embeds
        self.adapters = [] if model.embeds else [*model.adapters, *(settings.get("adapters") or {})]
        files = [*model.compiled, *model.weights, *filter(None, [model.embeddings])]
        self.modified = model.folder.stat().st_mtime
        self.size = sum(path.stat().st_size for path in files)
        layout = check_build(model, model_headers(model), settings.get("max_context")) if model.compiled else None
        self.input_modalities = input_modalities(model, layout)
        self.max_context = layout.limit if layout else None  # the simulator's is known once it has been opened
        self.opened: dict[type[Opened], Opened] = {}

    @property
    def kind(self) -> type[Opened]:
        """What it is made for."""
        return Embedder if self.is_embedding else LLM

    @property
    def loaded(self) -> bool:
        return bool(self.opened)

    @property
    def device_memory(self) -> int:
        return sum(engine_of(opened).device_memory or 0 for opened in self.opened.values())

    def open(self, kind: type[Opened], progress: Progress | None, check: Callable[[LLM], None]) -> Opened:
        """`check` raises if a chat model cannot take the server's own flags."""
        opened: Opened
        if kind is Embedder:
            settings = {name: value for name, value in self._settings.items() if name in EMBEDDER_SETTINGS}
            opened = Embedder(self._source, **settings, progress=progress)
        else:
            settings = {name: value for name, value in self._settings.items() if name != "final_norm"}
            opened = LLM(self._source, **settings, progress=progress)
            try:
                check(opened)
                for adapter in self._settings.get("adapters") or ():
                    engine_of(opened).requests.check({"adapter": adapter})
            except BaseException:
                opened.close()
                raise
        self.max_context = opened.max_context
        return opened
