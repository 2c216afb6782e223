"""What is written to the cache directory, who may read it, and what may be deleted from it."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from axllm import CacheError, InputError
from axllm.api.precompute import store_opening
from axllm.base.messages import parse_messages
from axllm.base.options import Options
from axllm.cache.file import read_entry
from axllm.cli.commands import cli
from tests.support import axllm, tiny, user

SYSTEM = "You run the ferry kiosk.\n" + "Tickets cost 5. " * 6
DATA = Path(__file__).parents[1] / "data"


def run(*arguments):
    return CliRunner().invoke(cli, ["cache", *map(str, arguments)], catch_exceptions=False, standalone_mode=False)


def implicit(llm):
    return store_opening(llm.engine, parse_messages([{"role": "system", "content": SYSTEM}]), Options(), pinned=False)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def make_read_only(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("mkdir", "open", "replace"):  # permissions do not stop root
        monkeypatch.setattr(os, name, refuse)


@pytest.mark.parametrize("name", ["m", "model", "model.safetensors", "half"])
def test_rm_deletes_no_weights(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "half.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:100])
    before = set(folder.iterdir())
    with pytest.raises(InputError, match="No cache"):
        run("rm", name, "--cache-dir", folder)
    run("rm", "--all", "--cache-dir", folder)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("by_name", [False, True])
def test_rm_deletes_a_damaged_cache(sim, by_name):
    path = sim.precompute(SYSTEM)
    path.write_bytes(path.read_bytes()[:-9])
    run("rm", path.stem if by_name else "--all")
    assert not path.exists()


def test_what_is_written_unasked_is_for_its_owner_alone(checkpoint, tmp_path, usual_umask):
    home = tmp_path / "user-cache"
    axllm("chat", checkpoint, "--system", SYSTEM, "--max-tokens", 2, stdin="Hi\n", env={"AXLLM_CACHE_DIR": ""})
    written = list((home / "axllm").rglob("*"))
    assert {".safetensors", ".packed"} <= {path.suffix for path in written}
    assert [path for path in written if mode(path) & 0o077] == []


def test_an_implicit_cache_that_others_can_read_becomes_private_when_it_is_used(sim):
    path = implicit(sim)
    path.chmod(0o644)
    sim.reset()
    sim.chat([{"role": "system", "content": SYSTEM}, *user("Hi")], max_tokens=1)
    assert mode(path) == 0o600


def test_a_built_cache_can_be_shipped_even_if_it_replaces_an_implicit_one(sim, usual_umask):
    assert implicit(sim) == (path := sim.precompute(SYSTEM))
    assert (mode(path), read_entry(path).pinned) == (0o644, True)


@pytest.mark.parametrize("write", [tiny.write_checkpoint, tiny.write_hybrid])
def test_precompute_returns_the_cache_in_a_read_only_folder(load, tmp_path, monkeypatch, write):
    folder = write(tmp_path / "model")
    shipped = load(folder).precompute(SYSTEM, metadata={"revision": 3}).rename(tmp_path / "kv/kiosk.safetensors")
    llm = load(folder)
    make_read_only(monkeypatch)
    with llm.engine.tracing() as calls:
        assert llm.precompute(SYSTEM) == llm.precompute(SYSTEM, metadata={"revision": 3}) == shipped
        for system, metadata in ((SYSTEM[:-9], None), (SYSTEM, {"revision": 4})):
            with pytest.raises(CacheError, match="Read-only"):
                llm.precompute(system, metadata=metadata)
    assert calls == []


@pytest.mark.parametrize("version", ["cache-v1", "cache-v2"])
def test_so_it_does_a_released_one(load, tmp_path, monkeypatch, version):
    folder = shutil.copytree(DATA / version, tmp_path / version)
    llm = load(folder / "model", cache_dir=folder)
    make_read_only(monkeypatch)
    assert llm.precompute("the old ferry and the river") == folder / "kiosk.safetensors"


def test_precompute_builds_a_damaged_cache_again(sim):
    entry = read_entry(sim.precompute(SYSTEM))
    data = bytearray(entry.path.read_bytes())
    data[entry.checksums.offset - 2] ^= 1
    entry.path.write_bytes(data)
    assert sim.precompute(SYSTEM) == entry.path
    assert [result["status"] for result in json.loads(run("verify", "--json").output)] == ["ok"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "tiny", "out", "--format", "cpp", "--id", "a", "--system", "red"], "not both"),
        (["verify", "--adapter", "polite"], "only with a MODEL"),
        (["build", "tiny", "--system", "red", "--metadata", "a=1", "--metadata", "a=2"], "each KEY once"),
    ],
)
def test_no_flag_is_dropped(arguments, cause):
    with pytest.raises(InputError, match=cause):
        run(*arguments)
