"""Stored caches of models with recurrent layers, shared rows or two KV widths."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors import safe_open

from axllm import CacheError
from axllm.api.precompute import store_opening
from axllm.base.messages import parse_messages
from axllm.base.options import Options
from axllm.base.tensors import BF16
from axllm.cache.file import read_entry, write_entry
from tests.support import assert_close, axllm, tiny, tiny_gemma4, user
from tests.support.emulator.models import SMALL

SYSTEM = "0123456789" * 15
LABELS = {"identity": {}, "model": "", "text": "", "system": "", "pinned": True, "metadata": {}}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_hybrid(tmp_path_factory.mktemp("hybrid") / "tiny")


@pytest.fixture(scope="module", params=["hybrid", "gemma4"])
def family(request, hybrid, tmp_path_factory):
    return hybrid if request.param == "hybrid" else tiny_gemma4.write_checkpoint(tmp_path_factory.mktemp("g") / "tiny")


def chat(system=SYSTEM):
    return [{"role": "system", "content": system}, *user("Hello")]


def tokens_from_disk(llm, load, source, messages):
    """Also checks that the result is that of a model with no cache."""
    count = llm.chat(messages, max_tokens=1).stats.cached_on_disk
    ids = llm.render(messages)
    assert_close(llm.logits(ids), load(source, cache_dir="none", groups=SMALL).logits(ids))
    return count


def write_sample(path, count=150):
    """Two widths, a layer without rows, a negative key and two snapshots."""
    generator = np.random.default_rng(0)
    layers = [generator.normal(size=(2, count, width)).astype(BF16) for width in (2, 4)]
    snapshots = {at: [generator.integers(0, 256, size, np.uint8) for size in (5, 12)] for at in (count, 2)}
    write_entry(path, [-(2**40), *range(1, count)], layers, [2, 0, 4], snapshots, **LABELS)
    return layers, snapshots


def test_a_stored_prompt_serves_a_fresh_load(backend, load, family):
    entry = read_entry(backend(family).precompute(SYSTEM))
    assert entry.fields["version"] == "2"
    assert tokens_from_disk(backend(family), load, family, chat()) == len(entry.tokens) > 150


def test_a_changed_end_goes_on_from_the_snapshot_before_it(load, hybrid):
    entry = read_entry(load(hybrid).precompute(SYSTEM + " 12:00"))
    assert list(entry.states) == [len(entry.tokens) - 64, len(entry.tokens)]
    assert tokens_from_disk(load(hybrid), load, hybrid, chat(SYSTEM + " 13:30")) == len(entry.tokens) - 64
    assert tokens_from_disk(load(hybrid), load, hybrid, chat(SYSTEM[:50] + " other")) == 0


def test_the_system_prompt_serves_without_its_example_turns(load, hybrid):
    examples = [*user("red"), {"role": "assistant", "content": "green"}]
    entry = read_entry(load(hybrid, snapshot_memory=0).precompute(SYSTEM, messages=examples))
    assert 150 < tokens_from_disk(load(hybrid), load, hybrid, chat()) < len(entry.tokens)


def test_a_prompt_that_is_stored_already_costs_a_new_chat_no_pass(load, hybrid):
    load(hybrid).precompute(SYSTEM)
    engine = load(hybrid).engine
    engine.runner.stack.trace = []
    assert store_opening(engine, parse_messages(chat()[:1]), Options(), pinned=False) is None
    assert engine.runner.stack.trace == []


def test_a_damaged_snapshot_is_reported_and_not_used(load, hybrid, caplog):
    entry = read_entry(load(hybrid).precompute(SYSTEM))
    (listed,) = json.loads(axllm("cache", "list", "--json").stdout)
    assert (listed["version"], listed["snapshots"]) == (2, [len(entry.tokens) - 64, len(entry.tokens)])
    data = bytearray(entry.path.read_bytes())
    data[entry.checksums.offset - 1] ^= 1
    entry.path.write_bytes(data)
    assert "snapshot" in axllm("cache", "verify", status=1).stdout
    assert tokens_from_disk(load(hybrid), load, hybrid, chat()) == 0
    assert "fails its checksum" in caplog.text


def test_a_version_2_file_still_opens_and_hits(load, tmp_path):
    """tests/data/cache-v2 was written when the format was new. It must never be made again."""
    folder = shutil.copytree(Path(__file__).parents[1] / "data/cache-v2", tmp_path / "v2")
    llm, stored = load(folder / "model", cache_dir=folder), read_entry(folder / "kiosk.safetensors")
    assert tokens_from_disk(llm, load, folder / "model", chat("the old ferry and the river")) == len(stored.tokens)


def test_the_vendors_folders_are_refused(family, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text('{"system_prompt": "Hello", "precompute_len": 5}')
    for command in (["import", family, "theirs"], ["export", family, "out", "--format", "cpp", "--system", "Hello"]):
        assert "cannot hold" in axllm("cache", *command, status=1).stderr
    assert not (tmp_path / "out").exists()


def test_the_file_is_what_the_manual_says(tmp_path):
    layers, snapshots = write_sample(tmp_path / "file")
    with safe_open(tmp_path / "file", "np") as file:
        tensors, fields = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    assert tensors["tokens"][0] == -(2**40)
    seal, shapes = fields.pop("checksum"), {name: tensor.shape for name, tensor in tensors.items()}
    sealed = json.dumps([fields, shapes], sort_keys=True).encode() + tensors["tokens"].tobytes()
    assert seal == xxhash.xxh3_64_hexdigest(sealed)
    names = ["kv.0", "kv.2", "state.2.0", "state.2.1", "state.150.0", "state.150.1"]
    for name, written in zip(names, [*layers, *snapshots[2], *snapshots[150]], strict=True):
        assert np.array_equal(tensors[name], written)
    parts = [np.split(half, [64, 128]) for rows in layers for half in rows] + [[tensors[x]] for x in names[2:]]
    assert tensors["checksums"].tolist() == [
        xxhash.xxh3_64_intdigest(block.tobytes(), (int(seal, 16) + (p << 32) + b) % 2**64)
        for p, blocks in enumerate(parts)
        for b, block in enumerate(blocks)
    ]


def test_any_range_of_rows_and_any_snapshot_reads_back(tmp_path):
    layers, snapshots = write_sample(tmp_path / "file")
    entry, generator = read_entry(tmp_path / "file"), random.Random(0)
    for _ in range(50):
        start, stop = sorted(generator.sample(range(151), 2))
        for found, written in zip(entry.rows(start, stop), layers, strict=True):
            assert np.array_equal(found, written[:, start:stop])
    for length, state in snapshots.items():
        assert all(map(np.array_equal, entry.snapshot(length), state))


def test_no_flipped_bit_and_no_cut_goes_unnoticed(tmp_path):
    path, generator = tmp_path / "file", random.Random(0)
    write_sample(path, count=5)
    whole = path.read_bytes()
    for at in range(len(whole)):
        flipped = bytearray(whole)
        flipped[at] ^= 1 << generator.randrange(8)
        for damaged in (flipped, whole[:at]):
            path.write_bytes(damaged)
            with pytest.raises(CacheError):
                read_entry(path).verify()
