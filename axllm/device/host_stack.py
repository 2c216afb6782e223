"""The stack that keeps the KV rows on the host and drives sessions: axengine's or the simulator's."""

import math
from collections.abc import Sequence
from itertools import count
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from axllm.base.tensors import BF16, Array, as_bytes
from axllm.device.contract import read_layout
from axllm.device.drivers.library import RunError
from axllm.device.layout import PER_LAYER_INPUT, Group
from axllm.device.stack import POST, Call, Stack, StateSides, model_name
from axllm.model.axmodel import Signature, Tensor, Tensors
from axllm.model.description import Model

_BY_ROW = ("input", "indices", "mask", PER_LAYER_INPUT)  # a recurrent layer's inputs with a value for each row


class Session(Protocol):
    """One compiled file, with the interface of `axengine.InferenceSession`."""

    def get_inputs(self, shape_group: int = 0) -> Sequence[Any]: ...

    def get_outputs(self, shape_group: int = 0) -> Sequence[Any]: ...

    def run(self, output_names: None, input_feed: dict[str, Array], *, shape_group: int = 0) -> list[Array]: ...


def read_signature(session: Session) -> Signature:
    signature: Signature = []
    for group in count():
        try:
            nodes = session.get_inputs(group), session.get_outputs(group)
        except (IndexError, ValueError):  # the only way to learn the number of groups
            break
        sides = ([Tensor(node.name, tuple(node.shape), np.dtype(node.dtype)) for node in side] for side in nodes)
        signature.append(Tensors(*sides))
    return signature


class HostStack(Stack):
    def __init__(self, sessions: Sequence[Session], model: Model, max_context: int | None) -> None:
        """`sessions` are the layers, then the post model if there is one."""
        self._sessions = list(sessions)
        self._kinds, self._embeds, self._max_context = model.layer_kinds, model.embeds, max_context
        self._read_shapes()
        self._output = np.zeros(0)
        self._sides = StateSides(self.layout)
        self._states = {  # by layer, side and half
            layer: [[np.zeros(size, np.uint8) for size in spec.state_bytes] for _ in range(2)]
            for layer, spec in enumerate(self.layout.specs)
            if spec.state_bytes
        }
        self.zero_rows()

    def _read_shapes(self) -> None:
        signatures = [read_signature(session) for session in self._sessions]
        layers = signatures[: len(self._kinds)]
        post = signatures[POST] if len(signatures) > len(layers) else None
        self.layout = read_layout(layers, post, self._kinds, self._max_context, self._embeds)
        self._roles = [
            [([(x.role, x) for x in inputs], [x.role for x in outputs]) for inputs, outputs in signature]
            for signature in signatures
        ]
        self._lora: list[dict[str, Array]] = [{} for _ in self._kinds]

    def run(self, call: Call) -> None:
        self._sides.forget_previous()
        hidden = call.hidden
        for layer, layer_type in enumerate(self.layout.type_of[: call.depth]):
            group, spec = call.shape.groups[layer_type], self.layout.specs[layer]
            values = {"input": hidden, "indices": call.indices, "mask": call.masks[layer_type], **self._lora[layer]}
            if call.per_layer is not None:
                values[PER_LAYER_INPUT] = np.ascontiguousarray(call.per_layer[layer : layer + 1])
            if spec.state_bytes:
                hidden = self._run_recurrent(layer, group, values, call.real)
            elif spec.kv_source is not None:
                values["K_cache"], values["V_cache"] = self._shared_rows(spec.kv_source, group, call)
                hidden = self._run(layer, group.number, values, call.real)["output"]
            else:
                hidden = self._run_attention(layer, group, values, call)
            if self.tap:
                self.tap(layer, hidden[0, : call.real].copy())
            if deepstack := call.deepstack_for(layer):
                rows, features = deepstack
                hidden = hidden.copy()  # the session may still own it
                hidden[0, rows] += features
        self._output = hidden
        self._sides.swap(call.depth)

    def _run_attention(self, layer: int, group: Group, values: dict[str, Array], call: Call) -> Array:
        cache, rows = self._cache[layer], slice(call.start, call.start + call.real)
        if group.history:
            values["K_cache"], values["V_cache"] = cache[:1, : group.history], cache[1:, : group.history]
        outputs = self._run(layer, group.number, values, call.real)
        cache[0, rows] = outputs["K_cache_out"][0, : call.real]
        cache[1, rows] = outputs["V_cache_out"][0, : call.real]
        return outputs["output"]

    def _shared_rows(self, source: int, group: Group, call: Call) -> tuple[Array, Array]:
        """K and V for a layer that reads those of `source`: the history, then this call's rows."""
        cache = self._cache[source].view(np.uint16)
        rows = np.zeros((2, group.history + group.rows, cache.shape[2]), np.uint16)
        history = cache[:, : group.history]
        rows[:, : history.shape[1]] = history
        rows[:, group.history : group.history + call.real] = cache[:, call.start : call.start + call.real]
        return rows[:1].view(BF16), rows[1:].view(BF16)

    def _run_recurrent(self, layer: int, group: Group, values: dict[str, Array], real: int) -> Array:
        side = self._sides.current[layer]
        state, new_state = self._states[layer][side], self._states[layer][1 - side]
        if group.rows == 1 or not self._recurrent_by_row:
            return self._advance(layer, group, values, real, state, new_state)
        output = np.zeros_like(values["input"])
        for row in range(real):
            one_row = {role: values[role][:, row : row + 1].copy() for role in _BY_ROW if role in values}
            output[:, row] = self._advance(
                layer, self.layout.decode_group(layer), values | one_row, 1, state, new_state
            )
            state = new_state
        return output

    def _advance(
        self, layer: int, group: Group, values: dict[str, Array], real: int, state: list[Array], new_state: list[Array]
    ) -> Array:
        outputs = self._run(layer, group.number, values | {"K_cache": state[0], "V_cache": state[1]}, real)
        new_state[0][:] = as_bytes(outputs["K_cache_out"])
        new_state[1][:] = as_bytes(outputs["V_cache_out"])
        return outputs["output"]

    def read_output(self, rows: int) -> Array:
        return self._output[0, :rows]

    def post(self, row: int) -> Array:
        return self.post_of(self._output[0, row])

    def post_of(self, hidden: Array) -> Array:
        assert self.layout.post_output, "only a build with a post model is asked to run it"
        outputs = self._run(POST, 0, {"input": hidden[None, None]}, 1)
        return outputs[self.layout.post_output.role].reshape(-1)

    def _run(self, layer: int, group: int, values: dict[str, Array], rows: int) -> dict[str, Array]:
        inputs, outputs = self._roles[layer][group]
        feed = {}
        for role, tensor in inputs:
            value = values.get(role)
            if value is None:  # a first chunk's unused cache
                value = np.zeros(tensor.shape, tensor.dtype)
            elif (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
                # A state is kept as bytes, and a recurrent layer may take only the first row of the positions.
                value = value.reshape(-1).view(np.dtype(tensor.dtype))[: math.prod(tensor.shape)].reshape(tensor.shape)
            feed[tensor.name] = value
        start = perf_counter()
        try:
            results = self._sessions[layer].run(None, feed, shape_group=group)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise RunError.at(model_name(layer), error) from error
        self._spent(layer, rows, start, perf_counter())
        return dict(zip(outputs, results, strict=True))

    def read_rows(self, layer: int, start: int, stop: int) -> Array:
        return np.array(self._cache[layer][:, start:stop])

    def write_rows(self, layer: int, start: int, rows: Array) -> None:
        self._cache[layer].view(np.uint16)[:, start : start + rows.shape[1]] = rows.view(np.uint16)

    def zero_rows(self) -> None:
        # Zero pages cost no memory until they are written.
        shapes = ((2, self.layout.cache_rows(layer), spec.kv_width) for layer, spec in enumerate(self.layout.specs))
        self._cache = [np.zeros(shape, np.uint16).view(BF16) for shape in shapes]

    def _read_state(self, layer: int, half: int, size: int) -> Array:
        return self._states[layer][self._sides.current[layer]][half][:size].copy()

    def _write_state(self, layer: int, half: int, data: Array | None) -> None:
        self._states[layer][self._sides.current[layer]][half][:] = 0 if data is None else as_bytes(data)

    def _write_adapter(self, layer: int, matrices: dict[str, Array]) -> None:
        self._lora[layer] = matrices

    def close(self) -> None:
        for encoder in self.encoders:
            encoder.close()
        self._sessions, self._cache, self._lora, self._states = [], [], [], {}
