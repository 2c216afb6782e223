"""The simulated session is as strict as a device."""

import numpy as np
import pytest

from axllm import InputError
from axllm.base.tensors import BF16
from axllm.device.layout import Group
from axllm.model.folder import describe
from axllm.runtime.inputs import build_mask
from axllm.runtime.slot import Segment, Slot
from axllm.sim.families import open_layer, open_network


@pytest.fixture
def session(checkpoint):
    network = open_network(describe(checkpoint, "", None, None, lambda: None))
    session = open_layer(network, 0, [(1, 31), (4, 8)])
    session.thorough = True
    return session


def mask_for(group, held, new):
    slot = Slot(31)
    slot.append([1] * held, first_row=0)
    return build_mask(group, 0, [Segment(slot, [1] * new)])


def feed(session, group=0):
    random = np.random.RandomState(0)
    arrays = {x.name: random.uniform(0, 2, x.shape).astype(x.dtype) for x in session.get_inputs(group)}
    return arrays | {"mask": mask_for([Group(0, 1, 31), Group(1, 4, 8)][group], held=5, new=1)}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.pop("mask"),
        lambda x: x.update(extra=x["mask"]),
        lambda x: x.update(input=x["input"].astype(np.float32)),
        lambda x: x.update(K_cache=x["K_cache"][:, :5]),
        lambda x: x.update(indices=x["indices"].astype(np.int64)),
        lambda x: x.update(indices=x["indices"] + 31),
        lambda x: x.update(V_cache=np.asfortranarray(x["V_cache"])),
    ],
)
def test_wrong_feeds_are_refused(session, spoil):
    arrays = feed(session)
    session.run(None, arrays)
    spoil(arrays)
    with pytest.raises(ValueError, match=r"input|positions"):
        session.run(None, arrays)


@pytest.mark.parametrize("group", [0, 1])
def test_hidden_rows_are_harmless_unless_they_hold_nan(session, group):
    arrays = feed(session, group)
    before = session.run(None, arrays, shape_group=group)[2][0, 0]
    arrays["V_cache"][0, 6] = 100
    assert (session.run(None, arrays, shape_group=group)[2][0, 0] == before).all()
    arrays["V_cache"][0, 4] = 100
    assert (session.run(None, arrays, shape_group=group)[2][0, 0] != before).any()
    arrays["V_cache"][0, 6] = np.nan
    assert np.isnan(session.run(None, arrays, shape_group=group)[2][0, 0]).all()


def test_the_chunks_columns_start_at_the_groups_size():
    mask = mask_for(Group(0, 3, 4), held=2, new=2)[0]
    assert mask.dtype == BF16
    assert (mask == 0).astype(int).tolist() == [[1, 1, 0, 0, 1, 0, 0], [1, 1, 0, 0, 1, 1, 0], [0] * 7]
    assert float(mask[2, 0]) == -65536


def test_the_default_table_is_qwen3s_and_grows_on_request(load, checkpoint):
    sizes = [(shape.rows, shape.history) for shape in load(checkpoint).engine.layout.shapes()]
    assert sizes == [(1, 2559), (128, 0), (128, 512), (128, 1024), (128, 1536), (128, 2048)]
    assert [load(checkpoint, max_context=limit).max_context for limit in (100, 4000)] == [100, 4000]
    with pytest.raises(InputError, match="chunk:decode:prefill"):
        load(checkpoint, groups="128")


def test_the_default_table_stops_growing(load, checkpoint):
    assert load(checkpoint, max_context=10**8).max_context == 32768
