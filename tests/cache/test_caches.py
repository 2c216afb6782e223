"""Stored and offloaded prefixes: reused when they are right, and never otherwise."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from axllm import CacheError, InputError
from axllm.api.precompute import store_opening
from axllm.base.messages import parse_messages
from axllm.base.tensors import BF16
from axllm.cache import identity, store
from axllm.cache.file import read_entry
from tests.support import ENCODINGS, assert_close, axllm, tiny, user
from tests.support.emulator.models import SMALL, compile_model

SYSTEM = "You run the ferry kiosk. 客厅 is not a port.\n" + "Tickets cost 5. " * 6


def chat(system=SYSTEM, text="Hello"):
    return [{"role": "system", "content": system}, *user(text)]


def first_token(llm, messages=None, **options):
    return llm.chat(messages or chat(), max_tokens=1, **options)


def files():
    return sorted(Path("kv").absolute().glob("*.safetensors"))


def test_a_long_stored_prompt_costs_a_new_load_one_pass(backend, load, checkpoint):
    groups, system = "128:2559:0,512,1024,1536,2048", "0123456789" * 149
    path = backend(groups=groups).precompute(system)
    llm, messages = backend(groups=groups), chat(system, "When does the old ferry leave?")
    reply, stored = first_token(llm, messages), len(read_entry(path).tokens)
    assert (reply.stats.prefill_passes, reply.stats.decode_passes) == (1, 0)
    assert reply.usage.cached_tokens == reply.stats.cached_on_disk == stored == 1498
    assert_close(llm.logits(llm.render(messages)), load(checkpoint, cache_dir="none").logits(llm.render(messages)))
    assert path.stat().st_size <= 1.02 * (stored * 3 * 2 * 32 * 2) + len(system) + 8 * stored


def test_the_file_is_plain_safetensors(sim):
    path = sim.precompute(SYSTEM, metadata={"fleet": "north", "revision": 3})
    with safe_open(path, "np") as file:
        ids, fields = file.get_tensor("tokens").tolist(), file.metadata()
        assert (file.get_tensor("kv.2").shape, file.get_tensor("kv.2").dtype) == ((2, len(ids), 32), BF16)
    assert ids == sim.render(chat())[: len(ids)]
    assert (fields["version"], json.loads(fields["metadata"])) == ("2", {"fleet": "north", "revision": 3})
    assert SYSTEM in fields["text"]


def test_a_version_1_file_still_opens_and_hits(load, tmp_path, cold):
    """tests/data/cache-v1 holds a cache of format 1, as 89b9b51 wrote it. It must never be made again."""
    folder = shutil.copytree(Path(__file__).parents[1] / "data/cache-v1", tmp_path / "v1")
    llm = load(folder / "model", cache_dir=folder)
    messages = chat("the old ferry and the river")
    assert first_token(llm, messages).stats.cached_on_disk == len(read_entry(folder / "kiosk.safetensors").tokens)
    assert_close(llm.logits(llm.render(messages)), load(folder / "model").logits(llm.render(messages)))


def test_a_part_of_a_stored_prefix_is_used_and_only_that_is_read(sim, load, checkpoint, cold):
    entry = read_entry(sim.precompute(SYSTEM + " Now it is 12:00."))
    with open(entry.path, "r+b") as file:  # damage the last row, which the request does not need
        file.seek(entry.checksums.offset - 1)
        file.write(b"\x7f")
    messages = chat(SYSTEM[:60] + " Now it is 12:01.")
    llm = load(checkpoint)
    assert first_token(llm, messages).stats.cached_on_disk > 50
    assert_close(llm.logits(llm.render(messages)), cold(llm.render(messages)))
    assert files() == [entry.path]


def test_identity_follows_content(use_driver, load, checkpoint, compiled, tmp_path, caplog, monkeypatch):
    use_driver("chip")
    load(checkpoint).precompute(SYSTEM)
    assert first_token(load(compiled)).usage.cached_tokens == 0
    assert "computed by sim-f32" in caplog.text
    load(compiled).precompute(SYSTEM)
    use_driver("card")
    copy = shutil.copytree(compiled, tmp_path / "elsewhere")
    assert first_token(load(copy)).usage.cached_tokens > 100
    layer = copy / "qwen2_p16_l1_together.axmodel"
    before = layer.stat()
    layer.write_bytes(layer.read_bytes().replace(b'"layer": 1', b'"layer": 0'))
    os.utime(layer, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_token(load(copy)).usage.cached_tokens == 0
    assert "the model files differ" in axllm("cache", "verify", copy, status=1).stdout


def test_adapters_and_precisions_have_their_own_caches(sim, load, checkpoint, tmp_path, caplog):
    a, b = (tiny.write_adapter(tmp_path / name, seed) for seed, name in enumerate("ab"))
    sim.precompute(SYSTEM, adapter=a)
    llm = load(checkpoint)
    assert [bool(first_token(llm, adapter=x).usage.cached_tokens) for x in (b, None, a)] == [False, False, True]
    assert "the adapter differs" in caplog.text
    assert first_token(load(checkpoint, weights="s8"), adapter=a).usage.cached_tokens == 0


def test_files_are_hashed_once_and_only_for_a_cache(load, checkpoint, monkeypatch):
    hashed, hash_file = [], identity.file_digest
    monkeypatch.setattr(identity, "file_digest", lambda path: hashed.append(path) or hash_file(path))
    first_token(load(checkpoint))
    assert not hashed
    time.sleep(0.03)
    load(checkpoint).precompute(SYSTEM)
    assert first_token(load(checkpoint)).usage.cached_tokens
    assert len(hashed) == 1


def test_a_model_that_changes_under_a_process_is_not_given_the_new_identity(load, tmp_path):
    llm = load(tiny.write_checkpoint(tmp_path / "model"))
    os.utime(tmp_path / "model/model.safetensors", (1, 1))
    with pytest.raises(CacheError, match="changed since"):
        llm.precompute(SYSTEM)


def test_any_damage_gives_a_warning_and_a_correct_reply(sim, cold, caplog):
    path, choose = sim.precompute(SYSTEM), random.Random(0)
    good, ids = path.read_bytes(), sim.render(chat())
    header, expected = 8 + len(good[8:].partition(b"]}}")[0]) + 3, cold(ids)
    digits = [at for at in range(header) if good[at : at + 1].isdigit()]
    for round_ in range(200):
        data, kind = bytearray(good), round_ % 5
        if kind == 0:
            del data[choose.randrange(len(data)) :]
        elif kind == 1:
            data[choose.choice(digits)] ^= 1  # lengths, offsets and shapes
        else:
            data[choose.randrange([8, header, len(data)][kind - 2])] ^= 1 << choose.randrange(8)
        path.write_bytes(data)
        with pytest.raises(CacheError, match=path.name):
            read_entry(path).verify()
        if round_ < 25:  # each computes the whole prompt
            os.utime(path, (round_, round_))
            sim.reset()
            caplog.clear()
            assert_close(sim.logits(ids), expected)
            assert path.name in caplog.text, (round_, kind)


def test_a_failed_save_is_reported_and_the_older_file_survives(sim, monkeypatch):
    path = sim.precompute(SYSTEM)
    good = path.read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CacheError, match=r"not saved.*No space"):
        sim.precompute(SYSTEM, metadata={"new": 1})
    assert path.read_bytes() == good
    assert not list(path.parent.glob("*.tmp"))


def test_a_directory_that_cannot_be_written(sim, load, checkpoint, monkeypatch):
    Path("a file").touch()
    done = axllm("chat", checkpoint, "--system", SYSTEM, "--max-tokens", 2, "--cache-dir", "a file/kv", stdin="Hi\n")
    assert "not saved" in done.stderr
    assert "first token" in done.stderr
    store_opening(sim.engine, parse_messages(chat()[:1]), sim.engine.options({}), pinned=False)

    def read_only(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("utime", "mkdir", "replace"):  # permissions do not stop root
        monkeypatch.setattr(os, name, read_only)
    assert first_token(load(checkpoint)).usage.cached_tokens > 100


SAVER = """
import itertools, sys, axllm
llm = axllm.LLM(sys.argv[1])
for number in itertools.count():
    print(llm.precompute("0123456789" * 100 + sys.argv[2] * (number % 3), metadata={"n": number}), flush=True)
"""


def test_two_savers_and_kill_9_lose_nothing(checkpoint, sim):
    reported = set()
    for pause in (0, 0.003, 0.011):
        savers = [subprocess.Popen([sys.executable, "-c", SAVER, checkpoint, x], stdout=subprocess.PIPE) for x in "ab"]
        reported |= {saver.stdout.readline().decode().strip() for saver in savers for _ in range(6)}
        time.sleep(pause)
        for saver in savers:
            saver.send_signal(signal.SIGKILL)
            saver.communicate()
        results = json.loads(axllm("cache", "verify", "--json").stdout)
        assert [result["status"] for result in results] == ["ok"] * len(reported) == ["ok"] * 5
    Path("kv/.0123456789abcdef.safetensors.123.tmp").touch()
    Path("kv/.model.safetensors.123.tmp").touch()
    sim.precompute("red")
    assert [path.name for path in Path("kv").glob(".*.tmp")] == [".model.safetensors.123.tmp"]


def test_the_stored_prefix_suits_templates_that_merge_the_system_prompt_or_print_the_date(load, tmp_path, caplog):
    template = "{{ strftime_now('%d %B') }}<|im_start|>user\n{{ messages[0].content }}\n\n{{ messages[1].content }}"
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template)
    load(folder, date="2020-02-02").precompute(SYSTEM)
    assert "--date" not in caplog.text
    reply = first_token(load(folder, date="2020-02-02"))
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1
    assert first_token(load(folder, date="2021-11-11")).usage.cached_tokens == 0
    assert "date" in axllm("cache", "verify", folder, status=1).stdout
    axllm("cache", "verify", folder, "--date", "2020-02-02")
    load(folder).precompute(SYSTEM)
    assert "--date" in caplog.text


def test_implicit_entries_are_evicted_by_use_and_built_ones_never(sim, monkeypatch):
    def implicit(system):
        time.sleep(0.01)
        return store_opening(sim.engine, parse_messages(chat(system)[:1]), sim.engine.options({}), pinned=False)

    built, first, second = sim.precompute("x" * 100), implicit("a" * 100), implicit("b" * 100)
    assert implicit("b" * 97 + "new") is None  # only a clock line has changed
    monkeypatch.setattr(store, "IMPLICIT_BYTES", 2.5 * first.stat().st_size)
    sim.reset()
    time.sleep(0.01)
    first_token(sim, chat("a" * 100))
    third = implicit("c" * 100)
    assert set(files()) == {built, first, third} != {built, second, third}


@pytest.mark.parametrize("budget", [128, 0.07])  # MiB; the second holds the chat, but no more
def test_a_chat_survives_side_requests(backend, cold, budget):
    llm = backend(cache_memory=budget)
    turn = first_token(llm).usage.prompt_tokens
    for word in ("Title ", "Tags  "):
        first_token(llm, user(word * 20))
    messages = [*chat(), {"role": "assistant", "content": "red"}, *user("again")]
    reply = first_token(llm, messages)
    assert reply.usage.cached_tokens >= turn > reply.stats.cached_in_memory > 100
    assert_close(llm.logits(llm.render(messages)), cold(llm.render(messages)))
    assert llm.engine.cache.host.free_bytes >= 0
    assert not files()


def test_a_long_reply_to_a_short_question_is_kept_too(scripted):
    llm = scripted("0123456789" * 8)
    talk = llm.conversation()
    talk.send("Hello")
    first_token(llm, user("red"))
    assert talk.send("again", max_tokens=1).stats.cached_in_memory > 80


def test_the_commands(checkpoint, tmp_path):
    for name, encode in ENCODINGS.items():
        Path(f"{name} é.txt").write_bytes(encode(SYSTEM + "\n"))
    Path("other.txt").write_text("You \x1b[2J sell [bold] tickets.")
    Path("tools.json").write_bytes(ENCODINGS["utf-16"]('[{"name": "light"}]'))
    Path("shots.json").write_text(json.dumps([*user("2+2"), {"role": "assistant", "content": "4"}]))
    flags = [x for path in sorted(tmp_path.glob("*.txt")) for x in ("--system-file", path)]
    assert len(set(axllm("cache", "build", checkpoint, *flags, "--metadata", "site=pier").stdout.splitlines())) == 2
    axllm("cache", "build", checkpoint, "--system", "red", "--tools", "tools.json", "--messages", "shots.json")
    entries = {entry["system"]: entry for entry in json.loads(axllm("cache", "list", "--json").stdout)}
    assert entries[SYSTEM]["metadata"] == {"site": "pier"}
    assert all(word in entries["red"]["text"] for word in ("light", "2+2"))
    assert "You [2J sell [bold] tickets." in axllm("cache", "list").stdout
    assert axllm("cache", "verify", checkpoint).stdout.count(" ok") == 3
    export = ["cache", "export", checkpoint, "out", "--format", "cpp", "--id"]
    assert "No cache" in axllm(*export, "nothing", status=1).stderr
    assert "has tools or example turns" in axllm(*export, entries["red"]["id"], status=1).stderr
    assert not Path("out").exists()
    axllm("cache", "rm", entries["red"]["id"][:6])
    assert "No cache" in axllm("cache", "rm", "../other.txt", status=1).stderr
    assert len(files()) == 2
    axllm("cache", "rm", "--all")
    assert not files()
    Path("latin.txt").write_bytes("café".encode("latin-1"))
    assert (
        "latin.txt is not UTF-8" in axllm("cache", "build", checkpoint, "--system-file", "latin.txt", status=1).stderr
    )


def test_precompute_takes_one_system_prompt(sim):
    with pytest.raises(InputError, match="only one"):
        sim.precompute("blue", messages=chat())


def test_cache_build_stores_the_vendors_own_system_prompt(card, compiled, tmp_path):
    assert "nothing to store" in axllm("cache", "build", compiled, status=1).stderr
    model = shutil.copytree(compiled, tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"axmodel_num": 3, "system_prompt": SYSTEM}))
    assert read_entry(Path(axllm("cache", "build", model).stdout.strip())).system == SYSTEM


def test_chat_stores_its_own_system_prompt(checkpoint):
    for _ in range(2):
        axllm("chat", checkpoint, "--system", SYSTEM, "--max-tokens", 2, stdin="Hi\n")
    assert [read_entry(path).pinned for path in files()] == [False]


@pytest.mark.parametrize("kind", ["cpp", "python", "python float32"])
def test_the_vendors_folders(card, load, checkpoint, compiled, cold, tmp_path, kind):
    entry = read_entry(load(compiled).precompute(SYSTEM))
    axllm("cache", "export", compiled, "out", "--format", kind.split()[0])
    config, count = json.loads(Path("out/config.json").read_text()), len(entry.tokens) - 3
    rows = np.fromfile("out/v_cache_2.bin", BF16).reshape(-1, 32)
    assert (config["system_prompt"], config["precompute_len"]) == (SYSTEM, count)
    assert (len(rows), config.get("axmodel_num")) == ((count, None) if kind == "cpp" else (255, 3))
    assert (rows[:count] == entry.layers[2].read()[1, :count]).all()
    assert not rows[count:].any()
    assert "not empty" in axllm("cache", "export", compiled, "out", "--format", "cpp", status=1).stderr
    if "float32" in kind:
        for path in Path("out").glob("*.bin"):
            np.fromfile(path, BF16).astype(np.float32).tofile(path)
        Path("out/config.json").write_text(json.dumps(config := config | {"dtype": str(np.float32)}))
    entry.path.unlink()

    other = compile_model(tiny.write_checkpoint(tmp_path / "other", seed=1), tmp_path / "other build", SMALL)
    assert "does not belong" in axllm("cache", "import", other, "out", status=1).stderr
    axllm("cache", "import", compiled, "out")
    llm = load(compiled)
    assert first_token(llm).stats.cached_on_disk == count
    assert_close(llm.logits(llm.render(chat())), cold(llm.render(chat())))
    Path("out/config.json").write_text(json.dumps(config | {"system_prompt": SYSTEM[:-3] + "6. "}))
    assert "does not belong" in axllm("cache", "import", compiled, "out", status=1).stderr
