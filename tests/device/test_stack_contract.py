"""What every stack promises the scheduler, whose sequences lie side by side in one KV cache."""

import numpy as np
import pytest

from axllm import DeviceError
from axllm.base.tensors import BF16
from axllm.device.layout import HIDE
from axllm.device.stack import Call

START, FILLED = 5, 24


def changed_rows(llm, rows, real, expect=None):
    """By layer, the cache rows that one call changes."""
    stack, random = llm.engine.runner.stack, np.random.default_rng(0)
    layout = stack.layout
    before = random.normal(size=(layout.layers, 2, FILLED, layout.specs[0].kv_width)).astype(BF16)
    for layer in range(layout.layers):
        stack.write_rows(layer, 0, before[layer])
    shape = layout.shape_for(rows, 0)
    hidden = np.zeros((1, rows, layout.hidden), BF16)
    hidden[0, :real] = random.normal(size=(real, layout.hidden))
    masks = []
    for group in shape.groups:  # each real row sees only itself
        mask = np.full((1, rows, group.history + rows), HIDE, np.uint16)
        mask[0, range(real), range(group.history, group.history + real)] = 0
        masks.append(mask.view(BF16))
    call = Call(shape, hidden, np.zeros((1, rows), np.uint32), masks, START, real)
    if expect:
        with pytest.raises(expect):
            stack.run(call)
    else:
        stack.run(call)
    after = np.stack([stack.read_rows(layer, 0, FILLED) for layer in range(layout.layers)])
    return [np.flatnonzero(changed).tolist() for changed in (after != before).any(axis=(1, 3))]


def test_a_call_changes_only_its_real_rows(backend):
    llm = backend()
    layout = llm.engine.layout
    assert changed_rows(llm, 1, 1) == [[START]] * layout.layers
    assert changed_rows(llm, layout.chunks[0], 3) == [[START, START + 1, START + 2]] * layout.layers


def test_a_failed_call_changes_no_other_rows(driver, loop, load, compiled):
    llm = load(compiled)
    driver.fail(driver.execute, 1)  # the second layer fails
    first, *others = changed_rows(llm, llm.engine.layout.chunks[0], 3, DeviceError)
    assert first == [START, START + 1, START + 2]
    assert not any(others)
