"""Requests share what is cached only under an equal `cache_salt`, wherever it is kept."""

import json

import pytest

from axllm import InputError
from tests.support import assert_close, axllm, tiny, user
from tests.support.emulator.models import SMALL
from tests.support.scenes import scene
from tests.support.vision_builds import vision_build

SYSTEM = "The code of the safe is " + "0123456789" * 8
CHAT = [{"role": "system", "content": SYSTEM}, *user("Hello")]


def cached(llm, salt, messages=CHAT):
    return llm.chat(messages, max_tokens=2, cache_salt=salt).usage.cached_tokens


@pytest.mark.parametrize("write", [tiny.write_checkpoint, tiny.write_hybrid])
def test_rows_and_snapshots_are_shared_only_under_an_equal_salt(load, tmp_path, write):
    llm = load(write(tmp_path / "model"), groups="64:1023:0,512")
    salts = ["a", "b", None, "\udc80"]
    assert [cached(llm, salt) for salt in salts] == [0] * 4
    assert min(cached(llm, salt) for salt in salts) > 80


def test_a_salt_does_not_change_the_result(sim, cold):
    ids = sim.render(CHAT)
    assert_close(sim.logits(ids, cache_salt="a"), cold(ids))
    assert sim.generate(ids, max_tokens=1).usage.cached_tokens == 0
    assert sim.generate(ids, max_tokens=1, cache_salt="a").usage.cached_tokens >= len(ids) - 1


def test_rows_in_host_memory_keep_their_salt(sim):
    cached(sim, "a")
    sim.generate("7" * 240, max_tokens=1)
    assert cached(sim, "b") == cached(sim, None) == 0
    assert sim.chat(CHAT, max_tokens=1, cache_salt="a").stats.cached_in_memory > 80


@pytest.mark.parametrize(
    "read",
    [
        lambda llm: llm.prefill(CHAT, cache_salt="a"),
        lambda llm: llm.classify(CHAT, ["red", "blue"], cache_salt="a"),
        lambda llm: llm.chat_many([CHAT], max_tokens=2, n=2, cache_salt="a"),
        lambda llm: llm.conversation(SYSTEM, cache_salt="a").send("Hello", max_tokens=1),
    ],
    ids=["prefill", "classify", "chat_many", "conversation"],
)
def test_every_way_to_read_a_prompt_takes_the_salt(sim, read):
    read(sim)
    assert cached(sim, None) == 0
    assert cached(sim, "a") > 80


def test_a_stored_cache_serves_only_its_salt(load, checkpoint):
    axllm("cache", "build", checkpoint, "--system", SYSTEM, "--cache-salt", "open sesame")
    (result,) = json.loads(axllm("cache", "verify", checkpoint, "--json").stdout)
    assert result["status"] == "ok"
    llm = load(checkpoint, groups=SMALL)
    assert cached(llm, None) == cached(llm, "b") == 0
    assert llm.chat(CHAT, max_tokens=1, cache_salt="open sesame").stats.cached_on_disk > 80
    assert b"open sesame" not in llm.precompute(SYSTEM, cache_salt="open sesame").read_bytes()
    llm.precompute(SYSTEM)
    assert cached(llm, "c") == 0


def test_a_picture_is_encoded_again_for_another_salt(chip, load, checkpoint, tmp_path):
    llm, encodes = load(vision_build(checkpoint, tmp_path / "vlm", "InternVL3")), []
    for number, salt in enumerate(["a", "b", None, "a"]):
        question = {"role": "user", "content": "What is it?", "images": [scene(1)]}
        cached(llm, salt, [{"role": "system", "content": str(number)}, question])
        encodes.append(chip["encodes"])
    assert encodes == [1, 2, 3, 3]


@pytest.mark.parametrize("salt", ["", 7, b"a", "a" * 1025], ids=["empty", "number", "bytes", "long"])
def test_a_bad_salt_is_refused(sim, salt):
    with pytest.raises(InputError, match="cache_salt must be a string"):
        cached(sim, salt)
