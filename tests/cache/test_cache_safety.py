"""A stored cache is never wrong, never misses in silence, and never holds up other requests."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
from click.testing import CliRunner

from axllm import CacheError, DeviceError
from axllm.api.precompute import export_vendor, store_opening
from axllm.api.settings import Settings
from axllm.base.messages import parse_messages
from axllm.base.options import Options
from axllm.base.tensors import BF16
from axllm.cache import identity, store
from axllm.cache.file import read_entry, write_entry
from axllm.cli.cache import verify_entries
from axllm.cli.commands import cli
from tests.support import assert_close, tiny, tiny_gemma4, user
from tests.support.emulator.models import compile_model
from tests.support.vision_builds import vision_build

FARES = "".join(f"Pier {pier} costs {pier * 37 % 100}.\n" for pier in range(9))
SYSTEM = "You run the ferry kiosk by the old river.\nIt opens at 9.\n" + FARES
EDITED = SYSTEM.replace("at 9", "at 10")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_hybrid(tmp_path_factory.mktemp("hybrid") / "tiny")


def chat(system=SYSTEM):
    return [{"role": "system", "content": system}, *user("Hello")]


def from_disk(llm, system=SYSTEM, **options):
    return llm.chat(chat(system), max_tokens=1, **options).stats.cached_on_disk


def implicit(llm, system):
    return store_opening(llm.engine, parse_messages(chat(system)[:1]), Options(), pinned=False)


def files():
    return set(Path("kv").absolute().glob("*.safetensors"))


def verify(model=None, system=None):
    (result,) = verify_entries(store.Store(Path("kv")), model and str(model), Settings(), None, system)
    return result["status"], result["reason"]


def replace_unseen(path, data=None):
    """As `cp -p` or a reproducible build does: with the same size and modification time."""
    before, old = path.stat(), path.read_bytes()
    time.sleep(0.01)  # a tick of the file system's clock
    path.write_bytes(data or old[:-2] + bytes([old[-2] ^ 1, old[-1]]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("is_hashed", [False, True])
def test_weights_that_were_replaced_after_loading_are_refused(load, tmp_path, is_hashed):
    llm = load(tiny.write_checkpoint(tmp_path / "model"))
    before = {llm.precompute("red")} if is_hashed else set()
    replace_unseen(tmp_path / "model/model.safetensors")
    with pytest.raises(CacheError, match=r"model\.safetensors has changed since"):
        llm.precompute(SYSTEM)
    assert files() == before


@pytest.mark.parametrize(
    "name", ["*l1_together.axmodel", "embed_tokens_per_layer*", "per_layer_projection_norm*", "encoder*"]
)
def test_so_is_every_other_file_of_a_build(chip, load, checkpoint, tmp_path, name):
    if "per_layer" in name:
        build = compile_model(
            tiny_gemma4.write_checkpoint(tmp_path / "gemma"), tmp_path / "build", prefix="gemma4_text"
        )
    else:
        build = vision_build(checkpoint, tmp_path / "build", "InternVL3")
    llm, (path,) = load(build), build.glob(name)
    replace_unseen(path)
    with pytest.raises(CacheError, match=f"{path.name} has changed since"):
        llm.precompute("red")


def test_a_file_that_is_replaced_while_the_model_loads_is_refused(load, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    llm = load(folder, progress=lambda done, total: done == 1 and replace_unseen(folder / "model.safetensors"))
    with pytest.raises(CacheError, match="changed since"):
        llm.precompute(SYSTEM)


@pytest.mark.parametrize(
    "first_use",
    [
        lambda llm, adapter: from_disk(llm, adapter=adapter),
        lambda llm, adapter: llm.logits("red", adapter=adapter),
        lambda llm, adapter: llm.precompute("red", adapter=adapter),
    ],
    ids=["chat", "logits", "precompute"],
)
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_adapter_that_was_replaced_after_its_first_use_is_refused(sim, tmp_path, first_use, name):
    adapter = tiny.write_adapter(tmp_path / "adapter", 1)
    first_use(sim, adapter)
    before, path = files(), adapter / name
    replace_unseen(path, path.read_bytes().replace(b", ", b" ,", 1) if name.endswith(".json") else None)
    for _ in range(2):
        with pytest.raises(CacheError, match=f"{name} has changed since the adapter was loaded"):
            sim.precompute(SYSTEM, adapter=adapter)
        sim.logits("red", adapter=adapter)
    assert files() == before


def test_a_retrained_adapter_is_read_again_and_never_stored_with_the_old_ones_rows(
    sim, load, checkpoint, cold, tmp_path
):
    used, other = (tiny.write_adapter(tmp_path / name, seed) for seed, name in enumerate("ab"))
    name, ids = "adapter_model.safetensors", sim.render(chat())
    sim.logits(ids, adapter=used)
    shutil.copyfile(other / name, used / name)
    sim.precompute(SYSTEM, adapter=used)
    llm = load(checkpoint)
    assert from_disk(llm, adapter=other) > 150
    assert_close(llm.logits(ids, adapter=other), cold(ids, adapter=other))
    with pytest.raises(CacheError, match=f"{name} has changed since"):
        sim.precompute("red", adapter=used, progress=lambda done, total: replace_unseen(used / name))


def test_a_replaced_tokenizer_is_not_taken_from_its_packed_copy(load, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    before, path = load(folder).tokenize("<think>"), folder / "tokenizer.json"
    replace_unseen(path, path.read_bytes().replace(b"<think>", b"<thank>"))
    assert load(folder).tokenize("<thank>") == before


@pytest.mark.parametrize("family", ["checkpoint", "hybrid"])
def test_nan_from_a_cancelled_prefill_is_not_stored(load, request, family):
    folder, cancel = request.getfixturevalue(family), threading.Event()
    llm = load(folder, groups="16:511:0,128,256")
    embeddings = llm.engine.runner.embeddings
    sound, embeddings.table = embeddings.table, np.full((tiny.VOCAB, tiny.BASE["hidden_size"]), np.nan, BF16)
    llm.chat(chat(), cancel=cancel, progress=lambda done, total: done >= 32 and cancel.set())
    embeddings.table = sound
    llm.precompute(SYSTEM)
    assert verify(folder) == ("ok", None)
    ids = llm.render(chat())
    assert_close(load(folder).logits(ids), load(folder, cache_dir="none").logits(ids))


@pytest.mark.parametrize("method", ["read_rows", "_read_state"])
def test_nan_that_the_logits_do_not_show_is_not_stored(load, hybrid, monkeypatch, method):
    llm = load(hybrid)
    stack = llm.engine.runner.stack
    read = getattr(stack, method)
    monkeypatch.setattr(stack, method, lambda *where: np.full_like(read(*where), np.nan if "rows" in method else 255))
    with pytest.raises(DeviceError, match="nothing was stored"):
        llm.precompute("red")
    assert not files()


def test_nor_is_it_exported(sim, monkeypatch):
    stack = sim.engine.runner.stack
    read = stack.read_rows
    monkeypatch.setattr(stack, "read_rows", lambda *where: np.full_like(read(*where), np.nan))
    with pytest.raises(DeviceError, match="nothing was stored"):
        export_vendor(sim.engine, "red", Path("exported"), "cpp")
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    ("place", "value"), [("rows", np.nan), ("rows", -np.inf), ("rows", np.inf), ("snapshot", np.nan)]
)
def test_a_file_that_holds_nan_is_named_and_not_used(load, hybrid, caplog, place, value):
    llm = load(hybrid)
    entry = read_entry(llm.precompute("red green blue"))
    layers = [tensor.read() for tensor in entry.layers.values()]
    snapshots = {length: [part.read() for part in parts] for length, parts in entry.states.items()}
    if place == "rows":
        layers[1][1, 3, 0] = value
    else:
        snapshots[len(entry.tokens)][1].view(np.float32)[5] = value
    widths = [spec.kv_width for spec in llm.engine.layout.specs]
    labels = {"model": "", "text": "", "system": "", "pinned": True, "metadata": {}}
    write_entry(entry.path, entry.tokens.tolist(), layers, widths, snapshots, identity=entry.identity, **labels)
    status, reason = verify()
    assert (status, "NaN" in reason, place in reason.partition("damaged")[2]) == ("damaged", True, True)
    llm.reset()
    assert from_disk(llm, "red green blue") == 0
    assert caplog.text.count(entry.path.name) == 1


@pytest.mark.parametrize(
    ("system", "warnings"),
    [
        (EDITED, 1),
        ("Be brief. " + SYSTEM, 1),
        (SYSTEM.replace("It opens at 9.\n", ""), 1),
        (SYSTEM.replace("\n", "\r\n"), 0),
        (SYSTEM + "It is 12:00.", 0),
        ("You run a shop. " + "good morning " * 30, 0),
    ],
    ids=["edit", "new start", "lost line", "line ends", "clock", "unrelated"],
)
def test_an_edited_prompt_gets_one_warning(sim, caplog, system, warnings):
    sim.precompute(SYSTEM)
    for _ in range(2):
        sim.reset()
        from_disk(sim, system)
    assert caplog.text.count("resembles the cache") == warnings


def test_so_does_the_one_that_a_chat_stores_for_itself(sim, caplog):
    sim.precompute(SYSTEM)
    implicit(sim, EDITED)
    from_disk(sim, EDITED)
    assert caplog.text.count("resembles the cache") == 1


def test_an_old_revision_beside_the_new_one_is_no_cause_for_a_warning(sim, caplog):
    sim.precompute(SYSTEM)
    sim.precompute(EDITED)
    from_disk(sim, EDITED)
    assert "resembles" not in caplog.text


@pytest.mark.parametrize("family", ["checkpoint", "hybrid"])
def test_verify_shows_where_an_edited_prompt_parts_and_what_is_reused(load, request, family, caplog):
    folder = request.getfixturevalue(family)
    load(folder).precompute(SYSTEM)
    assert verify(folder, SYSTEM) == ("ok", None)
    status, reason = verify(folder, EDITED)
    assert status == "miss"
    assert all(words in reason for words in ("line 2, column 13", "at 9.", "at 10."))
    assert f". {from_disk(load(folder), EDITED)} of its" in reason
    assert ("snapshot" in reason) == (family == "hybrid")
    assert "resembles the cache" in caplog.text


def test_the_commands_tell_revisions_apart(sim):
    sim.precompute(SYSTEM, metadata={"revision": 3})
    sim.precompute(EDITED)
    lines = CliRunner().invoke(cli, ["cache", "list"]).output.splitlines()[1:]
    facts = [("at 9." in line, "at 10." in line, '"revision": 3' in line) for line in lines]
    assert sorted(facts) == [(False, True, False), (True, False, True)]
    Path("kiosk.txt").write_text(SYSTEM.replace("ferry", "bus"))
    done = CliRunner().invoke(cli, ["cache", "verify", "--system-file", "kiosk.txt"], standalone_mode=False)
    assert (done.return_value, done.output.count("line 1, column 13")) == (1, 2)


def test_a_mistyped_directory_gets_one_warning(load, checkpoint, caplog):
    load(checkpoint, cache_dir="shipped").precompute(SYSTEM)
    assert "does not exist" not in caplog.text
    llm = load(checkpoint, cache_dir="shiped")
    assert from_disk(llm) == from_disk(llm) == 0
    assert caplog.text.count("shiped does not exist") == 1
    done = CliRunner().invoke(cli, ["cache", "verify", "--cache-dir", "shiped"], standalone_mode=False)
    assert (done.return_value, "does not exist" in done.output) == (1, True)


def test_so_does_one_from_the_environment_but_not_the_default(load, checkpoint, caplog, monkeypatch):
    monkeypatch.delenv("AXLLM_CACHE_DIR")
    from_disk(load(checkpoint))
    assert "does not exist" not in caplog.text
    assert CliRunner().invoke(cli, ["cache", "verify"], standalone_mode=False).return_value == 0
    monkeypatch.setenv("AXLLM_CACHE_DIR", "shiped")
    from_disk(load(checkpoint))
    assert caplog.text.count("shiped does not exist") == 1
    assert CliRunner().invoke(cli, ["cache", "verify"], standalone_mode=False).return_value == 1


def test_so_does_one_that_this_user_may_not_read(sim, monkeypatch, caplog):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not hold for root
    from_disk(sim)
    from_disk(sim)
    assert caplog.text.count("may not read the cache directory") == 1
    assert "may not read" in CliRunner().invoke(cli, ["cache", "list"]).output


@pytest.mark.parametrize("ahead", [(3600, 7200), (10**8, 2 * 10**8)])
def test_eviction_keeps_its_order_when_the_clock_goes_back(sim, monkeypatch, ahead):
    first, second = implicit(sim, "a" * 50), implicit(sim, "b" * 50)
    for path, seconds in zip((first, second), ahead, strict=True):
        os.utime(path, (time.time() + seconds,) * 2)
    monkeypatch.setattr(store, "IMPLICIT_BYTES", 2.5 * first.stat().st_size)
    sim.reset()
    assert from_disk(sim, "a" * 50)
    third = implicit(sim, "c" * 50)
    assert files() == {first, third}
    assert {third, implicit(sim, "d" * 50)} == files()


def test_a_held_lock_skips_an_optional_write_and_delays_only_a_build(sim, monkeypatch, caplog):
    monkeypatch.setattr(store, "_PATIENCE", 0)
    with ThreadPoolExecutor(2) as threads, filelock.FileLock("kv/.lock"):
        assert threads.submit(implicit, sim, SYSTEM).result(30) is None
        build = threads.submit(sim.precompute, SYSTEM)
        while "Waiting for another process" not in caplog.text and not build.done():
            time.sleep(0.005)
        assert threads.submit(sim.generate, "red", max_tokens=1).result(30).token_ids
        assert not files()
    assert files() == {build.result()}


def test_the_model_is_hashed_in_the_callers_thread(load, tmp_path, monkeypatch):
    folder, threads, digest = tiny.write_checkpoint(tmp_path / "model"), [], identity._digest
    monkeypatch.setattr(identity, "_digest", lambda files: threads.append(threading.current_thread()) or digest(files))
    for use in (
        lambda llm: llm.precompute(SYSTEM),
        lambda llm: implicit(llm, "red"),
        from_disk,
        lambda llm: llm.logits(llm.render(chat())),
        lambda llm: llm.prefill(chat()),
        lambda llm: llm.classify(chat(), ["red", "blue"]),
    ):
        threads.clear()
        use(load(folder))
        assert set(threads) == {threading.current_thread()}
