"""Stands in for axengine, with its known habits, where the real one is not installed."""

from types import SimpleNamespace

import numpy as np

from tests.support.emulator import compute
from tests.support.emulator.axmodel import read_model


def get_available_providers():
    return ["AxEngineExecutionProvider"]


class InferenceSession:
    def __init__(self, path, providers=None, provider_options=None):
        assert type(path) is str
        print("[INFO] Using provider")
        self._signature, recipe = read_model(path)
        self._program = compute.load(recipe)
        self._outputs = []

    def _nodes(self, tensors):
        return [SimpleNamespace(name=x.name, shape=list(x.shape), dtype=x.dtype) for x in tensors]

    def get_inputs(self, shape_group=0):
        return self._nodes(self._signature[shape_group].inputs)

    def get_outputs(self, shape_group=0):
        return self._nodes(self._signature[shape_group].outputs)

    def run(self, output_names, input_feed, run_options=None, shape_group=0):
        assert output_names is None
        plain = self._signature[0]
        if any(tensor.name not in input_feed for tensor in plain.inputs):
            raise ValueError("Required inputs are missing from input feed")
        names = zip(plain.inputs, self._signature[shape_group].inputs, strict=True)
        feed = {first.name: input_feed[tensor.name] for first, tensor in names}
        for earlier in self._outputs:  # one release hands out views of buffers that the next run overwrites
            earlier[:] = np.nan
        results = self._program(feed, shape_group)
        self._outputs = [results[tensor.name] for tensor in plain.outputs]
        return self._outputs
