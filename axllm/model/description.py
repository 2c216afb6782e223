"""What the files say about a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from axllm.model.axmodel import Header
from axllm.model.config import Config, HostSteps, LayerKind
from axllm.model.encoder_files import AudioFiles, VisionFiles

Progress = Callable[[int, int], None]  # (done, total)


@dataclass
class Model:
    """A compiled build (`layers`, `post`, `embeddings`) or a checkpoint (`weights`)."""

    name: str
    folder: Path
    tokenizer: Path  # a Hugging Face folder, the vendor's text file, or a .tiktoken file
    tokenizer_family: str  # the vendor's tokenizer_type
    config: Config  # Hugging Face's, where there is one
    layer_kinds: list[LayerKind]  # per layer
    sampling: dict[str, Any]
    stop_ids: set[int]
    layers: list[Path] = field(default_factory=list)
    post: Path | None = None
    headers: dict[Path, Header] = field(default_factory=dict)  # of the compiled files that are plain ONNX
    embeddings: Path | None = None
    host_steps: HostSteps = field(default_factory=HostSteps)
    weights: list[Path] = field(default_factory=list)
    chip: str | None = None  # the family that this machine runs, where it can be told
    system_prompt: str | None = None
    thinking: bool | None = None
    devices: list[int] = field(default_factory=list)
    adapters: dict[str, list[Path]] = field(default_factory=dict)  # the vendor's packed files, per layer
    default_adapter: str | None = None
    vision: VisionFiles | None = None  # None for a model that reads only text
    audio: AudioFiles | None = None  # Qwen3-ASR's
    embeds: bool = False  # it gives vectors instead of replies, and needs no `post`
    end_token: str = ""  # follows every text to embed, even if the tokenizer does not add it

    @property
    def windows(self) -> list[int]:
        """Per layer; 0 is full attention."""
        return [kind.window for kind in self.layer_kinds]

    @property
    def hears(self) -> bool:
        """Whether it writes down speech instead of replying."""
        return self.audio is not None

    @property
    def encoders(self) -> list[Path]:
        """The compiled models that make rows of a picture or a recording, in the order that they run."""
        if self.audio:
            return self.audio.encoders
        return [self.vision.encoder] if self.vision and self.vision.encoder else []

    @property
    def compiled(self) -> list[Path]:
        """The layer files, then the post model."""
        return [*self.layers, self.post] if self.post else [*self.layers]

    @property
    def embeds_pictures(self) -> bool:
        """Whether it is Qwen3-VL-Embedding."""
        return self.embeds and self.vision is not None and self.vision.family == "Qwen3-VL"
