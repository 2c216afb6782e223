"""A product's second release: named caches, `cache check`, and where the default directory is."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from axllm import CacheError, InputError
from axllm.cache import store
from axllm.cli.commands import cli
from tests.support import tiny, user

OLD = "You run the ferry kiosk.\nIt opens at 9.\n" + "Tickets cost 5. " * 4
NEW = OLD.replace("9", "10")
DATA = Path(__file__).parents[1] / "data"


def run(*arguments):
    done = CliRunner().invoke(cli, ["cache", *map(str, arguments)], catch_exceptions=False, standalone_mode=False)
    return done.return_value, done.output


def test_a_name_is_replaced_in_one_rename(sim, monkeypatch):
    other, path = sim.precompute("red", name="other"), sim.precompute(OLD, name="kiosk")
    seen, rename = [], os.replace

    def watch(source, target):
        seen.append({cache.system for cache in sim.caches()})
        rename(source, target)
        seen.append({cache.system for cache in sim.caches()})

    monkeypatch.setattr(os, "replace", watch)
    assert sim.precompute(NEW, name="kiosk") == path
    assert seen == [{"red", OLD}, {"red", NEW}]
    assert {(cache.name, cache.path) for cache in sim.caches()} == {("other", other), ("kiosk", path)}
    with sim.engine.tracing() as calls:
        assert sim.precompute(NEW, name="kiosk") == sim.precompute(NEW) == path
    assert (calls, len(seen)) == ([], 2)


def test_a_renamed_or_copied_file_is_replaced_too(sim):
    path = sim.precompute(OLD, name="kiosk")
    shutil.copy(path.rename(path.with_stem("a")), path.with_stem("b"))
    sim.precompute(NEW, name="kiosk")
    assert [(cache.id, cache.system) for cache in sim.caches()] == [("a", NEW)]


def test_a_name_is_never_a_path(sim, tmp_path):
    names = ["../up", "a/b", "Kiosk", "kiosk", "渡口", "."]
    assert {sim.precompute("red", name=name).parent for name in names} == {tmp_path / "kv"}
    for name in names:
        assert name in [cache.name for cache in sim.caches()]
        sim.remove_cache(name)
    assert sim.caches() == []
    for name in ("", " ", "a\nb", "x" * 101, 5):
        with pytest.raises(InputError, match="name is one line"):
            sim.precompute("red", name=name)


def test_the_library_removes_only_what_is_named_in_full(sim):
    path = sim.precompute("red")
    with pytest.raises(InputError, match="No cache"):
        sim.remove_cache(path.stem[:1])
    sim.remove_cache(path.stem)
    damaged = sim.precompute("red", name="kiosk")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    sim.remove_cache("kiosk")
    assert list(path.parent.glob("*.safetensors")) == []


@pytest.mark.parametrize("version", ["cache-v1", "cache-v2"])
def test_a_read_only_device_keeps_its_unnamed_cache_and_refuses_a_changed_prompt(load, tmp_path, monkeypatch, version):
    folder, system = shutil.copytree(DATA / version, tmp_path / version), "the old ferry and the river"
    assert run("check", folder / "model", "--system", system, "--cache-dir", folder)[0] == 0
    llm = load(folder / "model", cache_dir=folder)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # permissions do not stop root
    with llm.engine.tracing() as calls:
        assert llm.precompute(system, name="kiosk") == folder / "kiosk.safetensors"
        with pytest.raises(CacheError, match=r"Permission denied.*copy it there"):
            llm.precompute("the river", name="kiosk")
    assert calls == []


@pytest.mark.parametrize("write", [tiny.write_checkpoint, tiny.write_hybrid])
def test_check_passes_only_what_was_built(tmp_path, write):
    model = write(tmp_path / "model")
    Path("turns.json").write_text(json.dumps([*user("Hi"), {"role": "assistant", "content": "Ahoy"}]))
    Path("other.json").write_text(json.dumps([*user("Hi"), {"role": "assistant", "content": "Hello"}]))
    built = {"--system": OLD, "--name": "kiosk", "--messages": "turns.json", "--cache-salt": "a"}
    built["--tools"] = '[{"name": "horn", "parameters": {}}]'

    def cache(command, changes):
        return run(command, model, *(word for pair in (built | changes).items() for word in pair))

    assert cache("check", {})[0] == 1
    path = Path(cache("build", {})[1].strip())
    assert cache("check", {})[0] == cache("check", {"--system": OLD + "\r\n"})[0] == 0
    for flag, value, cause in [
        ("--system", NEW, "line 2, column 13"),
        ("--messages", "other.json", "the examples"),
        ("--tools", '[{"name": "bell", "parameters": {}}]', "the tools"),
        ("--name", "pier", "name"),
        ("--cache-salt", "b", "salt"),
        ("--metadata", "revision=2", "metadata"),
        ("--weights", "s8", "s8"),
    ]:
        status, output = cache("check", {flag: value})
        assert (status, cause in output.partition("\n")[2]) == (1, True), output
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    status, output = cache("check", {})
    assert (status, "damaged" in output) == (1, True)


def test_check_needs_no_device(chip, load, compiled, monkeypatch):
    load(compiled).precompute(OLD)
    monkeypatch.setattr("axllm.api.engine.Engine.__init__", None)
    assert run("check", compiled, "--system", OLD)[0] == 0
    assert run("check", compiled, "--system", NEW)[0] == 1


def test_the_working_directory_does_not_matter(load, checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("AXLLM_CACHE_DIR")
    monkeypatch.setattr(store, "_IN_CLONE", tmp_path / "clone/kvcache")
    for folder in ("clone/kvcache", "elsewhere", "product/kvcache"):
        (tmp_path / folder).mkdir(parents=True)

    def start_in(folder):
        monkeypatch.chdir(tmp_path / folder)
        return load(checkpoint)

    path = start_in("clone").precompute(OLD, name="kiosk")
    assert path.parent == tmp_path / "clone/kvcache"
    llm = start_in("elsewhere")
    reply = llm.chat([{"role": "system", "content": OLD}, *user("Hi")], max_tokens=1)
    assert reply.usage.cached_tokens == llm.caches()[0].tokens
    assert llm.precompute(NEW, name="kiosk") == path
    llm.precompute("red")
    assert {cache.system for cache in start_in("clone").caches()} == {NEW, "red"}
    assert start_in("product").caches() == []  # a folder of one's own is shipped, so it stands alone
