"""What a decode step keeps from the last one must never show."""

import random

import numpy as np
import pytest

from axllm import ModelError
from axllm.device.layout import Group
from axllm.model.embeddings import _open_table
from axllm.runtime.inputs import DecodeMask
from axllm.runtime.slot import Slot


@pytest.mark.parametrize("window", [0, 1, 5])
def test_an_updated_mask_shows_just_the_slots_window(window):
    choose, mask, slots = random.Random(0), DecodeMask(Group(0, 1, 40), window), [Slot(40), Slot(40)]
    for _ in range(1000):
        slot = slots[choose.random() < 0.2]
        if slot.history > 35 or choose.random() < 0.1:
            slot.truncate(choose.randrange(len(slot) + 1))
        else:
            slot.append([1], slot.history + (choose.random() < 0.05))
        mask.show(slot)
        seen = [*slot.rows.tolist(), 40][-window:]
        assert mask.array.astype("f").ravel().tolist() == [0 if row in seen else -65536 for row in range(41)]


@pytest.mark.parametrize("order", "CF")
def test_a_tables_rows_are_those_that_were_saved(tmp_path, order):
    saved = np.arange(24, dtype="f").reshape(6, 4).copy(order)
    np.save(tmp_path / "table.npy", saved)
    table = _open_table(tmp_path / "table.npy", 4, 6)
    for rows in (0, 5, [3], [5, -1, 0, 0]):
        assert table[rows].tolist() == saved[rows].tolist()


def test_a_table_that_is_cut_short_while_open_is_an_error(tmp_path):
    path = tmp_path / "table.bin"
    path.write_bytes(bytes(48))
    table = _open_table(path, 4, 6)
    path.write_bytes(bytes(44))
    with pytest.raises(ModelError, match="cut short"):
        table[5]
