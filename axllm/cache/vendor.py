"""The vendor's cache folders: `k_cache_N.bin`, `v_cache_N.bin` and `config.json`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from axllm.base.errors import CacheError, ModelError
from axllm.base.files import atomic_write
from axllm.base.tensors import BF16, Array, StoredTensor, as_bytes, to_float32
from axllm.cache.disk import checked_rows
from axllm.device.layout import Layout
from axllm.model.adapters import Adapter
from axllm.model.config import Config
from axllm.runtime.checks import similarity
from axllm.runtime.runner import Runner, read_rows, write_rows
from axllm.runtime.slot import Slot

_SAME_MODEL = 0.95


def check_format_holds(layout: Layout) -> None:
    """The vendor's folders have rows of one width for every layer, and nothing else."""
    if layout.recurrent_layers:
        lacking = "the state of this model's recurrent layers"
    elif len({spec.kv_width for spec in layout.specs}) > 1:
        lacking = "this model's layers, which share their rows or differ in width"
    else:
        return
    raise CacheError(f"The vendor's cache folders cannot hold {lacking}. Use 'axllm cache build'.")


class VendorCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            config = Config.read(folder / "config.json")
            if not config:
                raise CacheError(f"{folder} has no config.json, so it is not one of the vendor's caches.")
            self.system_prompt, self.count = config.need("system_prompt", str), config.size("precompute_len")
            self.metadata = config.section("metadata").values
            self._dtype = np.dtype(np.float32) if "float32" in config.value("dtype", "") else BF16
        except ModelError as error:
            raise CacheError(str(error)) from error

    def _rows(self, layout: Layout, start: int, stop: int) -> Iterator[Array]:
        if (self._folder / f"k_cache_{layout.layers}.bin").exists():
            raise CacheError(f"{self._folder} has more than this model's {layout.layers} layers.")
        width = layout.specs[0].kv_width
        row_bytes = width * self._dtype.itemsize
        for layer in range(layout.layers):
            halves = []
            for path in (self._folder / f"{half}_cache_{layer}.bin" for half in "kv"):
                size = path.stat().st_size if path.is_file() else 0
                if size % row_bytes or size < self.count * row_bytes:
                    raise CacheError(
                        f"{path} is missing, truncated or another model's: it has {size} bytes, "
                        f"not {self.count} or more rows of {row_bytes}."
                    )
                rows = StoredTensor(path, self._dtype, (stop - start, width), start * row_bytes).read()
                if not np.isfinite(to_float32(rows)).all():
                    raise CacheError(f"{path} holds NaN or infinite values.")
                halves.append(rows.astype(BF16))
            yield np.stack(halves)

    def load(self, runner: Runner, ids: list[int], adapter: Adapter | None) -> Slot:
        """Write the rows into an empty cache, after proving them by recomputing their first chunk and their last."""
        if len(ids) != self.count:
            raise CacheError(
                f"{self._folder} has {self.count} rows, but this model makes {len(ids)} tokens of its system "
                "prompt. It was built with another tokenizer or template; use 'axllm cache build'."
            )
        chunk = min(runner.layout.chunks, default=32)
        for start in sorted({0, max(0, len(ids) - chunk)}):
            slot = self._adopt(runner, ids[:start], adapter)
            runner.fill(slot, ids[start : start + chunk])
            self._compare(runner, slot, start)
        return self._adopt(runner, ids, adapter)

    def _adopt(self, runner: Runner, ids: list[int], adapter: Adapter | None) -> Slot:
        slot = runner.new_slot(adapter)
        if ids:
            write_rows(runner.stack, 0, self._rows(runner.layout, 0, len(ids)))
            slot.append(ids, 0)
        return slot

    def _compare(self, runner: Runner, slot: Slot, start: int) -> None:
        computed, stored = read_rows(runner.stack, slot.rows[start:]), self._rows(runner.layout, start, len(slot))
        for layer, (ours, theirs) in enumerate(zip(computed, stored, strict=True)):
            if layer == 0:  # row by row, since these depend on the token alone and so show an edited prompt
                ours, theirs = np.concatenate(ours), np.concatenate(theirs)
            if (score := min(map(similarity, ours, theirs))) < _SAME_MODEL:
                raise CacheError(
                    f"{self._folder} does not belong to this model and prompt: in layer {layer}, its rows from "
                    f"{start} correlate at {score:.2f} with recomputed ones. Use 'axllm cache build'."
                )


def write_vendor_cache(
    folder: Path, kind: str, layout: Layout, count: int, layers: Iterable[Array], system_prompt: str
) -> None:
    """Write each layer's `count` rows as the vendor's `cpp` or `python` program does."""
    config: dict[str, object] = {"system_prompt": system_prompt, "precompute_len": count}
    if kind == "python":
        config |= {"axmodel_num": layout.layers, "dtype": "<class 'ml_dtypes.bfloat16'>", "metadata": {}}
    try:
        if folder.exists() and any(folder.iterdir()):
            raise CacheError(f"{folder} is not empty. Name a new folder.")
        for layer, rows in enumerate(checked_rows(layers)):
            padding = layout.cache_rows(layer) - count if kind == "python" else 0
            for half, data in zip("kv", rows, strict=True):
                with atomic_write(folder / f"{half}_cache_{layer}.bin") as file:
                    file.write(as_bytes(data).tobytes() + bytes(2 * padding * layout.specs[0].kv_width))
        with atomic_write(folder / "config.json") as file:  # last: without it, nobody reads half a folder
            file.write(json.dumps(config, indent=2).encode())
    except OSError as error:
        raise CacheError(f"The cache was not exported to {folder}: {error.strerror}.") from error
