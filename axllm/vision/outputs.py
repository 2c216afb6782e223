"""Run the encoder on tiles, and keep its latest outputs."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import cache

import numpy as np

from axllm.backends.encoder import Encoder
from axllm.runtime.prompt import salt_digest
from axllm.tensors import BF16, Array
from axllm.vision.geometry import Geometry
from axllm.vision.tiles import Tile

_CACHE_BYTES = 32 << 20  # 14 pictures of Qwen3-VL-2B, which is about what its context holds


class EncoderOutputs:
    """The cache serves a picture that comes again after other text, where no prefix can."""

    def __init__(self, encoder: Encoder, geometry: Geometry) -> None:
        self._encoder, self._geometry = encoder, geometry
        self._recent: OrderedDict[bytes, Array] = OrderedDict()  # by salt and a tile's content, oldest first
        self._lock = threading.Lock()

    def prepare(self, tile: Tile, salt: str | None) -> Callable[[], Array]:
        """Decode now, in the caller's thread. The function gives (outputs, tokens, H), in the scheduler's."""
        content = salt_digest(salt) + tile.content
        if (known := self._find(content)) is not None:
            return lambda: known
        frames = tile.frames()
        return cache(lambda: self._encode(content, frames))

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def _encode(self, content: bytes, frames: Array) -> Array:
        if (known := self._find(content)) is not None:  # an earlier request had it too
            return known
        outputs = self._encoder.run(self._geometry.encoder_input(frames))
        rows = np.stack([output.reshape(self._geometry.tokens, -1).astype(BF16) for output in outputs])
        with self._lock:
            self._recent[content] = rows
            while len(self._recent) * rows.nbytes > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return rows

    def _find(self, content: bytes) -> Array | None:
        with self._lock:
            if content in self._recent:
                self._recent.move_to_end(content)
            return self._recent.get(content)
