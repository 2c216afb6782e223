"""Deepstack: a picture's features are added to the outputs of the first layers."""

import numpy as np

from axllm.base.tensors import BF16
from axllm.device.layout import HIDE
from axllm.device.stack import Call, Fault
from axllm.sim.families import open_layer
from tests.support import assert_close, tiny
from tests.support.emulator import compute

HIDDEN = tiny.BASE["hidden_size"]
REAL, PICTURE = 12, slice(3, 9)


def chunk(stack, features):
    """Each real row sees only itself, so a row's result depends on nothing but that row."""
    shape = stack.layout.shape_for(16, 0)
    hidden = np.zeros((1, 16, HIDDEN), BF16)
    hidden[0, :REAL] = np.random.default_rng(2).normal(size=(REAL, HIDDEN))
    mask = np.full((1, 16, 16), HIDE, np.uint16)
    mask[0, range(REAL), range(REAL)] = 0
    return Call(shape, hidden, np.zeros((1, 16), np.uint32), [mask.view(BF16)], 0, REAL, deepstack=features)


def deepstack(layers):
    features = np.zeros((layers, 16, HIDDEN), BF16)
    features[:, PICTURE] = np.random.default_rng(3).normal(size=features[:, PICTURE].shape)
    return features


def check_deepstack(stack, checkpoint):
    """Against the layers run one by one, with the features added in between."""
    features = deepstack(3)
    call = chunk(stack, features)
    stack.run(call)
    logits = [stack.post(row).copy() for row in range(REAL)]
    network, hidden = compute.network(str(checkpoint)), call.hidden
    for layer in range(3):
        unused = np.zeros((1, 1, HIDDEN), BF16)
        feed = {"K_cache": unused, "V_cache": unused, "indices": call.indices, "input": hidden, "mask": call.masks[0]}
        output = open_layer(network, layer, [(16, 0), (1, 255)]).run(None, feed)[-1]
        hidden = (output.astype(np.float32) + features[layer].astype(np.float32)).astype(BF16)
    for row in range(REAL):
        assert_close(logits[row].astype(np.float32), stack.post_of(hidden[0, row]).astype(np.float32))


def test_deepstack_features_are_added_to_the_layers_outputs(backend, checkpoint):
    check_deepstack(backend().engine.runner.stack, checkpoint)


def test_deepstack_on_the_copying_route_and_over_two_cards(driver, load, compiled, checkpoint):
    stack = load(compiled, devices="0,1" if driver.kind == "card" else None).engine.runner.stack
    check_deepstack(stack, checkpoint)
    assert stack.fall_back(Fault.CHAINING)
    check_deepstack(stack, checkpoint)


def test_only_picture_rows_visit_the_host(card, load, compiled):
    stack = load(compiled).engine.runner.stack

    def traffic(features):
        card.zero_counts()
        stack.run(chunk(stack, features))
        return np.array([card["to_host"], card["to_device"]])

    traffic(None)  # the mask stays on the device from here on
    text = traffic(None)
    assert text[0] == 0
    assert list(traffic(np.zeros_like(deepstack(2))) - text) == [0, 0]
    assert list(traffic(deepstack(2)) - text) == [2 * 6 * HIDDEN * BF16.itemsize] * 2
