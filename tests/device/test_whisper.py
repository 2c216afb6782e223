"""Whisper's two sessions on every backend, with the real whisper-tiny."""

import json
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby

import numpy as np
import pytest

from axllm.base.errors import DeviceError, DeviceMemoryError, InputError, ModelError
from axllm.device.drivers.library import CallList
from axllm.model.locate import locate
from axllm.runtime.backends import open_whisper
from axllm.sim.kernels import gelu
from axllm.speech.audio import RATE, log_mel
from tests.support import DATA, assert_matches, fake_axengine, recordings
from tests.support.emulator.whisper import compile_whisper

RECORDED = json.loads((DATA / "whisper_steps.json").read_text())
OPENING = RECORDED["opening"]
MIB = 1 << 20


def describe(folder):
    return locate(str(folder), None, None, lambda: None)


@pytest.fixture(scope="module")
def mel():
    samples = recordings.samples(RECORDED["recording"])
    return log_mel(np.pad(samples, (0, 30 * RATE - len(samples))), 80)


@pytest.fixture(scope="module")
def shallow(whisper_tiny, tmp_path_factory):
    """A build with one encoder layer, which is quick and hears nonsense."""
    folder = tmp_path_factory.mktemp("shallow")
    for path in whisper_tiny.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    config = json.loads((whisper_tiny / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"encoder_layers": 1}))
    return compile_whisper(folder, tmp_path_factory.mktemp("shallow-build"))


@pytest.fixture
def sessions(use_driver):
    with ExitStack() as opened:
        yield lambda folder, **settings: opened.enter_context(closing(open_whisper(describe(folder), **settings)))


def assert_hears_like_transformers(whisper, mel, files):
    whisper.encode(mel)
    whisper.prefill([50361, 7, 8, 9, 10, 11])  # a longer text that is taken back
    whisper.prefill(OPENING[:1])
    whisper.prefill(OPENING[1:-1], 1)
    tokens = list(OPENING)
    for recorded in RECORDED["steps"]:
        logits = whisper.step(tokens[-1], len(tokens) - 1)
        assert_matches(logits, recorded, tolerance=0.01)
        tokens.append(int(logits.argmax()))
    assert (files.text.decode(tokens), tokens[-1]) == (RECORDED["text"], files.eot)


@pytest.mark.parametrize("kind", ["sim", "chip", "card", "axengine"])
def test_greedy_text_is_transformers(kind, use_driver, sessions, whisper_tiny, mel, tmp_path, monkeypatch, caplog):
    folder = whisper_tiny if kind == "sim" else compile_whisper(whisper_tiny, tmp_path / "build")
    if kind == "axengine":
        monkeypatch.setitem(sys.modules, "axengine", fake_axengine)
    elif kind != "sim":
        use_driver(kind)
    assert_hears_like_transformers(sessions(folder), mel, describe(folder))
    assert "copied instead" not in caplog.text


def test_a_driver_that_cannot_chain_gets_copies(driver, sessions, whisper_tiny, mel, tmp_path, caplog):
    driver["no_chaining"] = 1
    folder = compile_whisper(whisper_tiny, tmp_path / "build")
    assert_hears_like_transformers(sessions(folder), mel, describe(folder))
    assert "copied instead" in caplog.text


def test_the_caches_stay_on_a_card_and_a_step_is_one_list_of_calls(card, sessions, shallow, mel, monkeypatch):
    whisper = sessions(shallow)
    card.zero_counts()
    whisper.encode(mel)
    assert card["to_device"] < mel.nbytes + 2000
    assert card["to_host"] < 300_000
    card.zero_counts()
    whisper.prefill(OPENING)
    assert card["to_host"] == 0

    lists, run = [], CallList.run
    monkeypatch.setattr(CallList, "run", lambda self, *arguments: lists.append(self) or run(self, *arguments))
    card.zero_counts()
    first = whisper.step(400, 4)
    assert (card["to_device"], card["to_host"], card["copies"]) == (4 + 4 + 4 * 448, 4 * 51865, 3 + 2 * 4 + 1)
    second = whisper.step(400, 5)
    assert lists == [lists[0]] * 2
    assert not np.array_equal(first, second)  # the first is still the caller's


class SlowToWake:
    """A lock whose waiter wakes long after its release. That is so on an idle machine, and by chance on a busy one."""

    def __init__(self):
        self._lock = threading.RLock()
        self._is_owned = self._lock._is_owned

    def __enter__(self):
        while not self._lock.acquire(blocking=False):
            time.sleep(0.003)

    def __exit__(self, *error):
        self._lock.release()


def test_a_transcription_and_a_reply_take_turns(driver, load, compiled, sessions, shallow, mel, monkeypatch):
    lock = SlowToWake()
    monkeypatch.setattr("axllm.device.drivers.base.device_lock", lambda hardware: lock)
    llm, whisper = load(compiled), sessions(shallow)
    whisper.encode(mel)
    order, run, replying = [], CallList.run, threading.Event()

    def logged(self, *arguments):
        hears = threading.current_thread() is threading.main_thread()
        order.append("hears" if hears else "replies")
        replying.set()
        time.sleep(0.002)  # as a device lets other threads run
        run(self, *arguments)

    monkeypatch.setattr(CallList, "run", logged)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(llm.generate, [5, 6, 7], max_tokens=40, ignore_eos=True)
        assert replying.wait(30)
        whisper.prefill([400] * 24)
        reply.result()
    turns = [len(list(calls)) for _, calls in groupby(order)]
    assert (order[0], order[-1]) == ("replies", "replies")
    assert len(turns) > 24, turns  # strict turns make 49. A busy machine may leave a thread without a core.


def test_tensors_are_taken_by_position(chip, sessions, whisper_tiny, tmp_path):
    def renamed(*groups):
        return [
            group._replace(inputs=[x._replace(name=f"in{place}") for place, x in enumerate(group.inputs)])
            for group in groups
        ]

    assert sessions(compile_whisper(whisper_tiny, tmp_path / "build", change=renamed)).backend == "native"
    assert chip["encodes"] == 1  # the check at load ran the decoder


def with_input(place, **changes):
    def change(encoder, decoder):
        decoder.inputs[place] = decoder.inputs[place]._replace(**changes)
        return encoder, decoder

    return change


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_input(1, shape=(6, 1, 448, 512)), r"'self_k' is float32 \[6, 1, 448, 512\].*\[4, 1, 448, 384\]"),
        (with_input(6, dtype=np.dtype(np.float32)), "'mask' is float32"),
        (lambda encoder, decoder: (encoder, decoder._replace(inputs=decoder.inputs[:-1])), "has 6 inputs"),
    ],
)
def test_other_tensors_are_refused(card, sessions, whisper_tiny, tmp_path, monkeypatch, change, message, readable):
    if not readable:  # as an encrypted file is not
        monkeypatch.setattr("axllm.device.whisper.read_axmodel", lambda path: None)
    with pytest.raises(ModelError, match=message):
        sessions(compile_whisper(whisper_tiny, tmp_path / "build", change=change))
    assert card["loads"] == (0 if readable else 2)


def test_another_chips_build_is_refused(card, sessions, whisper_tiny, tmp_path):
    with pytest.raises(ModelError, match="ax630c"):
        sessions(compile_whisper(whisper_tiny, tmp_path / "build", chip="ax630c"))


def test_memory_is_checked_before_anything_is_loaded(card, sessions, shallow):
    with pytest.raises(DeviceMemoryError, match="--device-memory 20 is too little"):
        sessions(shallow, device_memory=20)
    card["capacity"] = 140 * MIB
    with pytest.raises(DeviceMemoryError, match="Whisper needs 24 MiB") as refusal:
        sessions(shallow)
    assert card["loads"] == 0
    card["capacity"] += refusal.value.missing + 8 * MIB
    sessions(shallow).close()
    assert card.live() == {}


@pytest.mark.parametrize("call", ["axclrtEngineLoadFromFile", "axclrtMalloc", "axclrtEngineCreateIO"])
def test_a_load_that_fails_halfway_leaves_nothing(card, sessions, shallow, call):
    card.fail(call, after=1)
    with pytest.raises(DeviceError, match=call):
        sessions(shallow)
    assert card.live() == {}


def test_a_driver_that_loses_rows_is_refused_at_load(driver, sessions, shallow):
    driver["drop_copies"] = driver["drop_invalidate"] = 1
    with pytest.raises(DeviceError, match="--skip-check"):
        sessions(shallow)
    sessions(shallow, skip_check=True)


def test_what_would_reach_outside_the_tables_is_refused(card, sessions, shallow, mel):
    whisper = sessions(shallow)
    with pytest.raises(InputError, match="encode one first"):
        whisper.step(0, 0)
    with pytest.raises(InputError, match="features"):
        whisper.encode(mel.T)
    whisper.encode(mel)
    for tokens, offset, message in [([51865], 0, "ids"), ([-1], 0, "ids"), ([0], 1, "go on"), ([0] * 449, 0, "448")]:
        with pytest.raises(InputError, match=message):
            whisper.prefill(tokens, offset)
    whisper.close()
    with pytest.raises(DeviceError, match="closed"):
        whisper.step(0, 0)


def test_the_simulators_gelu_is_the_exact_one():
    x = np.concatenate([np.linspace(-12, 12, 4001), [-1e4, 1e4]]).astype(np.float32)
    exact = [value / 2 * (1 + math.erf(value / math.sqrt(2))) for value in x.tolist()]
    np.testing.assert_allclose(gelu(x[:, None])[:, 0], exact, atol=1e-6, rtol=2e-7)
