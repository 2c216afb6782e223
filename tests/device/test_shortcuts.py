"""Rows in place and one stream: the same bytes as the usual route, or else they are not used."""

from itertools import pairwise

import numpy as np
import pytest

from axllm import DeviceError
from axllm.api.settings import Settings
from axllm.cli import doctor
from axllm.cli.doctor import conclusion, examine
from axllm.device.drivers.card import _runtimes
from axllm.device.drivers.library import CallList, Library
from axllm.device.stack import Shortcut
from tests.support import assert_close, tiny, tiny_gemma4
from tests.support.emulator import OFFSET_FAULTS, STREAM_FAULTS
from tests.support.emulator.models import compile_model
from tests.support.sharing import with_cheap_chunks

IDS = tiny.prompt(25)
IN_PLACE, BOTH = (Shortcut.ROWS_IN_PLACE,), tuple(Shortcut)


def stack_of(llm):
    return llm.engine.runner.stack


def decoded(llm):
    """The logits after a prompt and five decode steps."""
    llm.logits(IDS[:-5])
    return [llm.logits(IDS[:length]) for length in range(len(IDS) - 4, len(IDS) + 1)][-1]


def decoded_exactly(llm):
    """The same, with the passes fixed, and with every cache row that was written."""
    runner = with_cheap_chunks(llm).engine.runner
    slot = runner.new_slot()
    for part in (IDS[:3], *([token] for token in IDS[3:8])):
        runner.fill(slot, part)
    logits = runner.logits().tobytes()
    return logits, [runner.stack.read_rows(layer, 0, 8).tobytes() for layer in runner.layout.kv_layers]


def write_family(family, folder):
    {"dense": tiny.write_checkpoint, "hybrid": tiny.write_hybrid, "gemma": tiny_gemma4.write_checkpoint}[family](folder)
    return folder


@pytest.mark.parametrize("family", ["dense", "hybrid", "gemma"])
def test_the_shortcuts_change_no_byte(driver, load, tmp_path, family):
    folder = compile_model(write_family(family, tmp_path / "source"), tmp_path / "model")
    unchecked = load(folder, skip_check=True)
    assert stack_of(unchecked).shortcuts == ()
    expected = decoded_exactly(unchecked)
    for devices in ([0], [0, 1]) if driver.kind == "card" else (None,):
        llm = load(folder, devices=devices)
        assert stack_of(llm).shortcuts == (BOTH if driver.kind == "card" and family != "gemma" else IN_PLACE)
        assert decoded_exactly(llm) == expected


@pytest.mark.parametrize("family", ["dense", "hybrid", "gemma"])
def test_a_pass_is_one_list_that_is_recorded_once(driver, load, tmp_path, monkeypatch, family):
    folder = compile_model(write_family(family, tmp_path / "source"), tmp_path / "model")
    runner, replayed, replay = with_cheap_chunks(load(folder)).engine.runner, [], CallList.run
    monkeypatch.setattr(CallList, "run", lambda calls, *rows: (replayed.append(calls), replay(calls, *rows)))
    slot = runner.new_slot()
    runner.fill(slot, IDS[:3])
    runner.fill(slot, IDS[3:4])
    replayed.clear()
    for token in IDS[4:10]:
        runner.fill(slot, [token])
    runner.fill(slot, IDS[10:15])
    assert len(replayed) == 7
    assert len(set(replayed[:6])) == (2 if family == "hybrid" else 1)  # its two state buffers take turns


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_replayed_steps_change_no_byte(driver, loop, load, tmp_path, family):
    """The reply outgrows the sliding window, and then the first decode group."""
    folder = compile_model(tiny.write_checkpoint(tmp_path / "source", family), tmp_path / "model", "16:19,63:0")
    llm = load(folder)
    reply = llm.generate(IDS[:1], max_tokens=30, ignore_eos=True, speculate=False)
    runner = load(folder, skip_check=True).engine.runner
    slot = runner.new_slot()
    for token, following in pairwise([IDS[0], *reply.token_ids]):
        runner.fill(slot, [token])
        assert runner.post().best == following
    for layer in runner.layout.kv_layers:
        assert stack_of(llm).read_rows(layer, 0, 30).tobytes() == runner.stack.read_rows(layer, 0, 30).tobytes()


@pytest.mark.parametrize("call", ["axclrtMemcpy", "axclrtEngineSetOutputBufferByIndex", "queued call"])
def test_a_replayed_step_that_fails_spoils_nothing(card, loop, load, compiled, cold, call):
    llm, options = load(compiled), {"max_tokens": 12, "ignore_eos": True, "speculate": False}
    ids = [IDS[0], *llm.generate(IDS[:1], **options).token_ids]
    llm.reset()
    card.fail(call, 25)
    with pytest.raises(DeviceError, match="Running layer"):
        llm.generate(IDS[:1], **options)
    assert_close(llm.logits(ids), cold(ids))


@pytest.mark.parametrize("fault", OFFSET_FAULTS)
def test_a_driver_that_mishandles_offsets_copies_the_rows(driver, load, compiled, cold, fault):
    driver[fault] = OFFSET_FAULTS[fault]
    llm = load(compiled)
    assert stack_of(llm).shortcuts == ()
    assert_close(decoded(llm), cold(IDS))


def test_every_kv_width_is_checked(driver, load, tmp_path):
    folder = compile_model(write_family("gemma", tmp_path / "source"), tmp_path / "model")
    widths = [spec.kv_width for spec in load(folder, skip_check=True).engine.layout.specs]
    narrow, wide = sorted(set(widths) - {0})
    for row_bytes, expected in ((2 * narrow, IN_PLACE), (2 * wide, ())):
        driver["round_offsets"] = row_bytes
        assert stack_of(load(folder)).shortcuts == expected


@pytest.mark.parametrize("fault", [*STREAM_FAULTS, "an old library"])
def test_a_driver_that_mishandles_streams_waits_for_each_layer(card, load, compiled, cold, monkeypatch, fault):
    if fault in STREAM_FAULTS:
        card[fault] = 1
    else:
        has = Library.has
        monkeypatch.setattr(Library, "has", lambda self, name: "Stream" not in name and has(self, name))
        for runtime in _runtimes.values():  # which remember the functions that they have found
            monkeypatch.delitem(vars(runtime.library), "axclrtCreateStream", raising=False)
    llm = load(compiled)
    assert stack_of(llm).shortcuts == IN_PLACE
    assert_close(decoded(llm), cold(IDS))


@pytest.mark.parametrize(
    ("call", "after", "place"),
    [
        ("axclrtEngineExecute", 1, "layer 1 "),
        ("axclrtEngineSetOutputBufferByIndex", 5, "layer 2 "),
        ("queued call", 1, "layers 0 to 2 "),
        ("axclrtSynchronizeStream", 0, "layers 0 to 2 "),
    ],
)
def test_a_queued_step_that_fails_leaves_nothing_queued(card, loop, load, compiled, cold, call, after, place):
    runner = load(compiled).engine.runner
    slot = runner.new_slot()
    runner.fill(slot, IDS[:-2])
    runner.fill(slot, IDS[-2:-1])
    card.fail(call, after)
    with pytest.raises(DeviceError, match=f"Running {place}"):
        runner.fill(slot, [7])
    card.zero_counts()
    runner.fill(slot, IDS[-1:])
    assert (card["decodes"], card["waits"]) == (3, 1)
    assert_close(runner.logits(padded=True), cold(IDS))


def test_a_shortcut_that_fails_only_on_later_layers_is_given_up(card, load, compiled, cold, caplog):
    card.fail("queued call", 2 * 2 + 2)  # after the two steps of two layers that try the stream
    llm = load(compiled)
    assert (stack_of(llm).shortcuts, stack_of(llm).chained) == ((), True)
    assert "fastest route" in caplog.text
    assert_close(decoded(llm), cold(IDS))


def test_layers_that_are_loaded_in_turn_write_in_place_too(card, load, checkpoint, tmp_path, cold):
    llm = load(compile_model(checkpoint, tmp_path / "model", size=1 << 20), device_memory=3.5)
    assert_close(decoded(llm), cold(IDS))
    card.zero_counts()
    llm.logits([*IDS, 7])
    assert (card["loads"], card["copies"], card["waits"]) == (2, 4, 0)


def test_a_mask_that_has_not_changed_stays_on_the_device(card, load, compiled):
    runner = load(compiled).engine.runner
    results = []
    for _ in range(2):
        card.zero_counts()
        runner.fill(runner.new_slot(), [7])
        results.append((card["copies"], runner.logits().copy()))
    assert [copies for copies, _ in results] == [3, 2]
    np.testing.assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [(None, ["ok", "ok"]), ("no_streams", ["ok", "note"]), ("ignore_offsets", ["note", "skipped"])],
)
def test_the_doctor_reports_the_routes(card, compiled, fault, statuses):
    if fault:
        card[fault] = 1
    findings = list(doctor.examine(str(compiled), Settings(), None))
    assert [x.status for x in findings if x.check in ("rows in place", "one stream")] == statuses
    assert conclusion(findings).startswith("Ready.")


@pytest.mark.parametrize("family", ["dense", "hybrid", "gemma"])
def test_a_token_is_one_list_with_its_post_model(driver, load, tmp_path, monkeypatch, family):
    llm = load(compile_model(write_family(family, tmp_path / "source"), tmp_path / "model"))
    replayed, replay, counts = [], CallList.run, []
    monkeypatch.setattr(CallList, "run", lambda calls, *rows: (replayed.append(calls), replay(calls, *rows)))
    for tokens in (2, 2, 7):  # the first only warms up
        llm.reset()
        replayed.clear()
        driver.zero_counts()
        llm.generate(IDS[:1], max_tokens=tokens, ignore_eos=True, speculate=False)
        counts.append(len(replayed))
        assert driver["posts"] == tokens
    assert counts[2] - counts[1] == 5


def test_a_post_model_that_fails_within_a_step_is_named(card, loop, load, compiled, cold):
    llm, options = load(compiled), {"max_tokens": 6, "ignore_eos": True, "speculate": False}
    ids = [IDS[0], *llm.generate(IDS[:1], **options).token_ids]
    llm.reset()
    card.fail("axclrtEngineExecute", 3)  # the layers are queued, so only the post model gets here
    with pytest.raises(DeviceError, match="Running the post model"):
        llm.generate(IDS[:1], **options)
    assert_close(llm.logits(ids), cold(ids))


@pytest.mark.parametrize(("loop", "words"), [("C", "in C"), ("Python", "in Python")], indirect=["loop"])
def test_the_doctor_says_which_loop_runs(loop, words):
    (finding,) = [x for x in examine(None, Settings(), None) if x.check == "pass loop"]
    assert finding.detail.startswith(words)
