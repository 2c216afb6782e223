"""Running an image encoder on the devices."""

import json
import shutil
import threading
from itertools import count

import numpy as np
import pytest

from axllm import DeviceError, InputError, ModelError
from axllm.base.tensors import BF16
from axllm.device.stack import model_name
from axllm.runtime.backends import open_encoder
from tests.support import assert_close, axllm, tiny
from tests.support.emulator.encoders import internvl_encoder, qwen_encoder, write_encoder
from tests.support.emulator.models import hollow_model

MIB = 1 << 20
HIDDEN = tiny.BASE["hidden_size"]
IDS = tiny.prompt(20)
QWEN = qwen_encoder(HIDDEN, 64, 96, deepstack=3)
FILE = "Qwen3-VL-2B-Instruct_vision.axmodel"
PIXELS = np.random.default_rng(0).integers(0, 256, QWEN.inputs[0].shape, np.uint8)


@pytest.fixture
def folder(compiled, tmp_path):
    folder = shutil.copytree(compiled, tmp_path / "model")
    write_encoder(folder / FILE, QWEN)
    return folder


def encoder_of(llm):
    engine = llm.engine
    return open_encoder(engine.model, engine.runner.stack)


def recording(group, count=2):
    random, (pixels,) = np.random.default_rng(1), group.inputs
    inputs = [random.uniform(0, 255, pixels.shape).astype(pixels.dtype) for _ in range(count)]
    return [(x, [random.normal(size=out.shape).astype(out.dtype) for out in group.outputs]) for x in inputs]


def assert_replays(encoder, recorded):
    results = [encoder.run(pixels) for pixels, _ in recorded]  # all first: a later call must not overwrite them
    for outputs, (_, expected) in zip(results, recorded, strict=True):
        for output, wanted in zip(outputs, expected, strict=True):
            assert output.dtype == wanted.dtype
            np.testing.assert_array_equal(output, wanted)


GROUPS = {
    "bytes to float32": QWEN,
    "bytes to bf16": qwen_encoder(HIDDEN, 64, 96, deepstack=3, dtype=BF16),
    "floats": internvl_encoder(HIDDEN, side=28, rows=4),
}


@pytest.mark.parametrize("name", GROUPS)
def test_the_outputs_arrive_whole_and_in_order(device, load, folder, name):
    recorded = recording(GROUPS[name])
    write_encoder(folder / FILE, GROUPS[name], recorded)
    encoder = encoder_of(load(folder, skip_check=True))
    assert [[tensor[:3] for tensor in side] for side in encoder.tensors] == list(GROUPS[name])
    assert_replays(encoder, recorded)


@pytest.mark.parametrize("name", GROUPS)
def test_an_encrypted_encoder_is_typed_by_its_byte_counts(driver, load, folder, name, monkeypatch):
    recorded = recording(GROUPS[name])
    write_encoder(folder / FILE, GROUPS[name], recorded)
    encoder = encoder_of(load(folder, skip_check=True))
    monkeypatch.setattr("axllm.model.axmodel._header", lambda model: None)  # the emulated driver has no cipher
    if "bf16" in name:  # two bytes could be fp16 too
        with pytest.raises(ModelError, match="of an unknown type"):
            encoder.run(recorded[0][0])
        return
    assert [[tensor[:3] for tensor in side] for side in encoder.tensors] == list(GROUPS[name])
    assert_replays(encoder, recorded)


def test_it_loads_once_on_first_use_and_is_counted(driver, load, folder):
    write_encoder(folder / FILE, QWEN, size=8 * MIB)
    llm = load(folder)
    engine, encoder = llm.engine, encoder_of(llm)
    llm.logits(IDS)
    assert encoder.tensors and encoder.identity
    assert driver["loads"] == 4  # three layers and the post model
    memory, held, time = engine.device_memory, driver["bytes"], engine.runner.stack.device_time

    with engine.tracing() as calls:
        thread = threading.Thread(target=encoder.run, args=[PIXELS])
        thread.start()
        thread.join()
        encoder.run(PIXELS)
    assert (driver["loads"], driver["encodes"]) == (5, 2)
    assert [(model_name(layer), rows) for layer, rows, _, _ in calls] == [("the encoder", 6)] * 2
    assert engine.runner.stack.device_time - time == pytest.approx(sum(end - start for _, _, start, end in calls))
    assert engine.device_memory - memory == pytest.approx(driver["bytes"] - held, abs=2048)

    llm.close()
    assert not driver.live()
    with pytest.raises(DeviceError, match="closed"):
        encoder.run(PIXELS)


def test_closing_frees_an_encoder_that_ran_on_the_old_engine(chip, load, folder):
    chip["old_engine"] = 1
    llm = load(folder)
    encoder_of(llm).run(PIXELS)
    llm.close()
    assert (chip.live(), chip["violations"]) == ({}, 0)


@pytest.fixture
def heavy(checkpoint, tmp_path):
    """Seven files of 16 MiB, and an encoder of 40."""
    folder = hollow_model(
        tmp_path / "heavy", checkpoint, groups="16:255:0", layers=6, hidden=64, vocab=448, size=16 * MIB
    )
    write_encoder(folder / FILE, QWEN, size=40 * MIB)
    return folder


def test_layers_make_room_for_it_within_the_budget(driver, load, heavy):
    llm = load(heavy, device_memory=120, skip_check=True)
    reply = llm.generate(IDS, max_tokens=3).token_ids
    assert driver["loads"] == 7
    first = encoder_of(llm).run(PIXELS)
    llm.reset()
    assert llm.generate(IDS, max_tokens=3).token_ids == reply
    assert driver["loads"] > 8  # some layers now take turns, and that leaves the encoder alone
    np.testing.assert_array_equal(encoder_of(llm).run(PIXELS), first)
    assert 100 * MIB < driver["peak_bytes"] <= 120 * MIB


def test_it_may_unload_layers_in_the_middle_of_a_reply(driver, load, heavy):
    llm, options = load(heavy, device_memory=120, skip_check=True), {"max_tokens": 8, "speculate": False}
    runner, encoder = llm.engine.runner, encoder_of(llm)
    runner.stack.use_shortcuts(runner.stack.possible_shortcuts())
    reply, calls, deliver = llm.generate([1], **options).token_ids, count(), runner.before_device_call
    runner.before_device_call = lambda: encoder.run(PIXELS) if next(calls) == 10 else deliver()
    assert llm.generate([1], **options).token_ids == reply
    assert driver["loads"] > 8


@pytest.mark.parametrize(("kind", "budget", "needed"), [("card", 60, 74), ("old chip", 120, 154)])
def test_too_small_a_budget_refuses_pictures_but_not_text(use_driver, load, heavy, kind, budget, needed):
    driver = use_driver(kind.split()[-1])
    driver["old_engine"] = kind == "old chip"
    llm = load(heavy, device_memory=budget, skip_check=True)
    loaded = driver["models"]
    with pytest.raises(DeviceError, match=f"{budget} is too little for the image encoder.*needs {needed} MiB"):
        encoder_of(llm).run(PIXELS)
    assert driver["models"] == loaded
    assert llm.generate(IDS, max_tokens=2).token_ids


def test_a_full_device_is_not_overloaded(card, load, heavy):
    llm = load(heavy, skip_check=True)
    card["capacity"] = card["bytes"] + 150 * MIB
    with pytest.raises(DeviceError, match="the image encoder needs 41 MiB more and the driver 128 MiB spare"):
        encoder_of(llm).run(PIXELS)
    assert card["loads"] == 7
    card["capacity"] += 20 * MIB
    assert encoder_of(llm).run(PIXELS)


@pytest.mark.parametrize(
    ("kind", "call", "after", "message"),
    [
        ("chip", "AX_ENGINE_CreateHandleV2", 0, f"Loading the image encoder .*{FILE}"),
        ("chip", "AX_SYS_MemAllocCached", 2, "Giving the image encoder its buffers"),
        ("chip", "AX_ENGINE_RunSync", 0, "Running the image encoder"),
        ("card", "axclrtEngineCreateContext", 0, f"Loading the image encoder .*{FILE}"),
        ("card", "axclrtMalloc", 2, "Giving the image encoder its buffers"),
        ("card", "axclrtEngineExecute", 0, "Running the image encoder"),
    ],
)
def test_a_failure_is_named_leaks_nothing_and_can_be_retried(
    use_driver, load, folder, cold, kind, call, after, message
):
    driver = use_driver(kind)
    llm = load(folder, skip_check=True)
    before = driver.live(), llm.engine.device_memory
    driver.fail(call, after)
    with pytest.raises(DeviceError, match=message):
        encoder_of(llm).run(PIXELS)
    if not message.startswith("Running"):
        assert (driver.live(), llm.engine.device_memory) == before
    assert_close(llm.logits(IDS), cold(IDS))
    assert len(encoder_of(llm).run(PIXELS)) == 4


def cut_short(path):
    path.write_bytes(path.read_bytes()[:200])


def not_a_number(path):
    write_encoder(path, QWEN, [(PIXELS, [np.full(tensor.shape, np.nan) for tensor in QWEN.outputs])])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short, "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: write_encoder(path, QWEN, chip="ax630c"), "compiled for an ax630c"),
        (lambda path: write_encoder(path, qwen_encoder(2 * HIDDEN, 64, 96)), "it is another model's"),
        (lambda path: write_encoder(path, qwen_encoder(HIDDEN, dtype=np.dtype("f2"))), "float32 or bfloat16"),
        (not_a_number, "not numbers"),
    ],
)
def test_a_bad_encoder_is_refused_and_text_still_works(card, load, folder, cold, damage, message):
    damage(folder / FILE)
    llm = load(folder, skip_check=True)
    with pytest.raises((ModelError, DeviceError), match=message):
        encoder_of(llm).run(PIXELS)
    assert_close(llm.logits(IDS), cold(IDS))


def test_pixels_or_a_size_that_do_not_fit_are_refused(card, load, folder, compiled):
    for pixels in (PIXELS[:, 1:], PIXELS.astype(np.float32)):
        with pytest.raises(InputError, match=r"takes 'hidden_states' uint8 \[1, 24, 512, 3\]"):
            encoder_of(load(folder, skip_check=True)).run(pixels)
    assert encoder_of(load(folder, image_size="96x64", skip_check=True)).tensors
    with pytest.raises(InputError, match="384x384 does not fit"):
        encoder_of(load(folder, image_size=384, skip_check=True)).run(PIXELS)
    for size in (0, "large", (1, 2, 3), 3.5, True):
        with pytest.raises(InputError, match="image_size must look like"):
            load(folder, image_size=size)
    with pytest.raises(InputError, match="only for Qwen"):
        load(compiled, image_size=384)
    with pytest.raises(ModelError, match="reads only text"):
        encoder_of(load(compiled, skip_check=True))


def test_another_encoder_has_another_identity(card, load, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    write_encoder(folder / "other_vision.axmodel", QWEN, recording(QWEN))
    usual, copied, other = (
        encoder_of(load(place, encoder=name, skip_check=True)).identity
        for place, name in ((folder, "Instruct"), (copy, None), (folder, "other"))
    )
    assert usual == copied != other


def test_inspect_shows_the_encoder_without_a_device(folder):
    write_encoder(folder / FILE.replace("vision", "vision_640x640"), qwen_encoder(HIDDEN, 640, 640))
    vision = json.loads(axllm("inspect", str(folder), "--json").stdout)["vision"]
    assert (vision["family"], vision["encoder"], vision["rows_per_call"]) == ("Qwen3-VL", FILE, 6)
    assert vision["inputs"] == "hidden_states uint8 [1, 24, 512, 3]"
    assert "640x640" in vision["other_encoders"]
    cut_short(folder / FILE)
    assert "truncated" in axllm("inspect", str(folder)).stdout
