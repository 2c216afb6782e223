"""The `sim` backend: simulated sessions on the host stack."""

import os
import re
from pathlib import Path

import numpy as np

from axllm.base.errors import InputError, ModelError
from axllm.device.contract import read_groups
from axllm.device.host_stack import HostStack
from axllm.device.stack import Call
from axllm.model.adapters import Adapter
from axllm.model.axmodel import read_axmodel
from axllm.model.builds import find_builds, list_files
from axllm.model.description import Model, Progress
from axllm.sim.encoders import AUDIO_TOWERS, SimulatedEncoder, open_sim_encoder
from axllm.sim.families import open_layer, open_network
from axllm.sim.sessions import GroupTable, PostSession

_LONGEST_CONTEXT = 1 << 15  # four times the longest real build


def group_table(text: str | None, max_context: int | None = None) -> GroupTable:
    """Read `chunk:decode sizes:prefill histories`. The default is Qwen3's build, grown to `max_context`."""
    if text is None:
        limit = min(max(2559, max_context or 0), _LONGEST_CONTEXT)
        return [(1, limit), *((128, history) for history in range(0, limit - 128, 512))]
    numbers = r"\d{1,6}(?:,\d{1,6})*"
    match = re.fullmatch(rf"(\d{{1,4}}):({numbers})(?::({numbers})?)?", str(text).replace(" ", ""))
    decode = [(1, int(size)) for size in match[2].split(",")] if match else []
    if not match or (1, 0) in decode or (match[3] and int(match[1]) < 2):
        raise InputError(
            f"groups must look like 128:2559:0,512,1024 (chunk:decode:prefill) or name a compiled build, not {text!r}."
        )
    return decode + [(int(match[1]), int(size)) for size in (match[3].split(",") if match[3] else ())]


def _layer_tables(groups: str | None, max_context: int | None, layers: int) -> list[GroupTable]:
    """One table per layer, from sizes or from a compiled build. If the layer counts differ, all use the same one."""
    place = os.path.expanduser(str(groups or ""))
    if not os.path.exists(place):
        return [group_table(groups, max_context)] * layers
    tables = [_file_table(layer, path) for layer, path in enumerate(_layer_files(Path(place)))]
    first = next(filter(None, tables), None)
    if first is None:
        raise InputError(f"{place} has only recurrent layers, which tell no context length. Give an attention layer.")
    return [table or first for table in tables] if len(tables) == layers else [first] * layers


def _file_table(layer: int, path: Path) -> GroupTable | None:
    """None for a recurrent layer, whose groups have no history."""
    header = read_axmodel(path)
    if header is None:
        raise ModelError(f"{path} is encrypted or not an .axmodel, so its groups cannot be read.")
    groups = read_groups(layer, header.signature, header.signature)
    return [(group.rows, group.history) for group in groups] if any(group.history for group in groups) else None


def _layer_files(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    builds = find_builds(list_files(place, depth=1))
    if len(builds) != 1:
        raise InputError(f"{place} holds {len(builds)} builds. Give --groups one build's folder, or one layer's file.")
    return [place / file for _, file in sorted(builds[0].layers.items())]


class SimStack(HostStack):
    backend = "sim"

    def __init__(
        self, model: Model, groups: str | None, weights: str, max_context: int | None, progress: Progress
    ) -> None:
        tables = _layer_tables(groups, max_context, len(model.windows))
        network = open_network(model, weights)
        self.device = f"the simulator ({weights})"
        # Fixed, so that a simulated reply never depends on how busy the machine is.
        self.chunk_cost = network.kernels.CHUNK_COST
        self._width = sum(map(sum, network.shape.projections.values()))
        # First, so that the head's large temporaries do not add to the peak.
        post = PostSession(network, model.embeds)
        self._layers = []
        for index, table in enumerate(tables):
            progress(index + 1, len(model.windows) + 1)
            self._layers.append(open_layer(network, index, table, mrope=network.shape.mrope_axes is not None))
        super().__init__([*self._layers, post], model, max_context)
        towers = AUDIO_TOWERS if model.audio else [open_sim_encoder] if model.vision else []
        self.encoders = [SimulatedEncoder(model, self.layout.hidden, self.encoder_spent, tower) for tower in towers]

    def run(self, call: Call) -> None:
        with np.errstate(all="ignore"):  # like a device, pass NaN on without a word; the runner reports it
            super().run(call)

    def check_adapter(self, adapter: Adapter | None) -> None:
        """The simulator takes any adapter: `set_adapter` gives the layers LoRA inputs of its rank."""

    def set_adapter(self, adapter: Adapter | None) -> None:
        for session in self._layers:
            session.set_rank(adapter.rank(self._width) if adapter else 0)
        self._read_shapes()
        super().set_adapter(adapter)

    def close(self) -> None:
        super().close()
        self._layers = []
