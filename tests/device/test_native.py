"""The native backend on the emulated driver: what it moves, what it checks, and what it gives back."""

import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

from axllm import LLM, DeviceError, InputError
from axllm.device.drivers import chip as chip_driver
from axllm.runtime.checks import branches_stay_apart
from tests.support import assert_close, axllm, tiny
from tests.support.emulator import LIVE, read_report
from tests.support.emulator.models import compile_model, hollow_model

IDS, MIB = tiny.prompt(60), 1 << 20


def test_what_a_decode_step_moves_at_real_sizes(driver, load, tmp_path):
    made = tiny.tokenizer()
    vocab = made.get_vocab() | {f"word{number}": number for number in range(tiny.TOKENS, 151_000)}
    made.model = type(made.model)(vocab, [])
    words = tiny.write_tokenizer(tmp_path / "words", made=made)
    llm = load(hollow_model(tmp_path / "model", words, groups="128:2559:0,128"))
    llm.logits(IDS)
    driver.zero_counts()
    steps = len(llm.generate([*IDS, 7], max_tokens=5, speculate=False).token_ids)
    assert (driver["decodes"], driver["prefills"], driver["posts"]) == (28 * steps, 0, 5)
    if driver.kind == "card":
        assert 0 < driver["to_device"] + driver["to_host"] <= 500_000 * steps
        assert (driver["copies"], driver["waits"]) == (4 * steps, steps)
        assert driver["requests"] == (4 + 28 + 1 + 1) * steps
    else:
        assert 0 < driver["synced"] <= 500_000 * steps


def test_opening_and_closing_leaves_nothing(driver, compiled):
    for _ in range(20):
        with LLM(compiled) as llm:
            assert driver.live()
        llm.close()
        assert not driver.live()


def test_two_models_share_the_driver_and_a_forgotten_one_is_released(driver, compiled, cold):
    first, second = LLM(compiled), LLM(compiled)
    first.close()
    assert_close(second.logits(IDS), cold(IDS))
    holder = [second]
    del second
    thread = threading.Thread(target=lambda: (holder.clear(), gc.collect()))  # a thread without a context
    thread.start()
    thread.join()
    assert not driver.live()


CALLS = {
    "chip": "AX_SYS_Init AX_ENGINE_Init AX_ENGINE_CreateHandleV2 AX_ENGINE_CreateContextV2 "
    "AX_SYS_MemAlloc AX_SYS_MemAllocCached",
    "card": "axclrtSetDevice axclrtEngineInit axclrtEngineLoadFromFile axclrtEngineCreateContext "
    "axclrtEngineGetIOInfo axclrtMalloc axclrtEngineCreateIO axclrtEngineSetInputBufferByIndex",
}


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_load_that_fails_or_is_interrupted_at_any_call_leaves_nothing(driver, compiled, interrupted):
    driver["fail_signal"] = signal.SIGINT * interrupted
    for call in CALLS[driver.kind].split():
        for after in (0,) if call.endswith(("Init", "Device")) else (0, 2):
            driver.fail(call, after)
            with pytest.raises(KeyboardInterrupt if interrupted else DeviceError, match=None if interrupted else call):
                LLM(compiled)
            assert not driver.live(), call


def test_errors_name_the_layer(driver, loop, load, compiled, cold):
    driver.fail("AX_ENGINE_CreateHandleV2" if driver.kind == "chip" else "axclrtEngineLoadFromFile", 3)
    with pytest.raises(DeviceError, match="layer 2"):
        load(compiled)
    llm = load(compiled)
    driver.fail(driver.execute, 4)
    with pytest.raises(DeviceError, match="layer 1"):
        llm.logits(IDS)
    assert_close(llm.logits(IDS), cold(IDS))


@pytest.mark.parametrize("moment", ["load", "decode"])
def test_sigterm_releases_the_device(driver, compiled, moment, tmp_path):
    loading = "AX_ENGINE_CreateHandleV2" if driver.kind == "chip" else "axclrtEngineLoadFromFile"
    call = {loading: 2} if moment == "load" else {driver.execute: 50}
    env = driver.environment(fail_signal=int(signal.SIGTERM), **call) | {"AXEMU_REPORT": str(tmp_path / "report")}
    axllm("generate", compiled, "Hello", "--ignore-eos", env=env, status=143)
    report = read_report(tmp_path / "report")
    assert report["loads"] >= 3
    assert not any(report[name] for name in (*LIVE, "violations"))


def test_exit_releases_the_device_and_the_library_is_silent(driver, compiled, tmp_path):
    code = "import axllm, signal, sys; llm = axllm.LLM(sys.argv[1]); llm.generate('Hi', max_tokens=2)\n"
    code += "assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and 'torch' not in sys.modules"
    env = os.environ | driver.environment(no_chaining=1) | {"AXEMU_REPORT": str(tmp_path / "report")}
    done = subprocess.run([sys.executable, "-c", code, compiled], env=env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert not any(read_report(tmp_path / "report")[name] for name in LIVE)


def test_a_driver_that_cannot_chain_gets_the_copying_fallback(driver, load, compiled, cold, caplog):
    driver["no_chaining"] = 1
    assert_close(load(compiled).logits(IDS), cold(IDS))
    assert "copied instead" in caplog.text


def test_a_driver_that_loses_rows_is_refused_at_load(driver, load, compiled):
    driver["drop_copies"] = driver["drop_invalidate"] = 1
    with pytest.raises(DeviceError, match=r"(?s)--backend axengine.*--skip-check"):
        load(compiled)
    load(compiled, skip_check=True)


def test_a_noisy_but_sound_build_passes_the_checks(card, load, checkpoint, tmp_path):
    llm = load(compile_model(checkpoint, tmp_path / "model", noise=0.05))
    llm.generate(IDS, beam_width=2, max_tokens=3)
    assert llm.engine.runner.stack.chained
    assert llm.engine.scheduler.masks.branches


def test_the_mask_check_stands_the_noise_of_a_deep_real_model(card, load, smol, tmp_path):
    runner = load(compile_model(smol, tmp_path / "model", noise=0.03), skip_check=True).engine.runner
    assert branches_stay_apart(runner)
    card["plain_masks"] = 1
    assert branches_stay_apart(runner) is False


def test_a_model_runs_in_under_half_its_memory(driver, load, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "deep", num_hidden_layers=10)
    folder = compile_model(source, tmp_path / "model", size=MIB)
    with LLM(folder) as llm:
        expected, need = llm.logits(IDS[:16]), driver["peak_bytes"]
    driver.zero_counts()
    llm = load(folder, device_memory=5.5)
    assert_close(llm.logits(IDS[:16]), expected)
    driver["loads"] = 0
    llm.logits(IDS[:17])
    assert driver["loads"] == 7  # the post model and three layers stay, and one place is for the others
    assert driver["peak_bytes"] <= llm.engine.runner.stack.device_memory <= 5.5 * MIB < need / 2
    with pytest.raises(DeviceError, match=r"--device-memory 2 is too little.* 3 MiB"):
        load(folder, device_memory=2)


def test_a_full_device_is_refused_before_it_is_overrun(driver, load, checkpoint, tmp_path, monkeypatch):
    folder = compile_model(checkpoint, tmp_path / "model", size=10 * MIB)
    driver["capacity"] = 160 * MIB
    (tmp_path / "mem_cmm_info").write_text("total size=1048576KB(1024MB),used=1KB(0MB),remain=163840KB(160MB + 0KB)")
    monkeypatch.setattr(chip_driver, "PROC", tmp_path)
    with pytest.raises(DeviceError, match=r"(?s)needs 40 MiB.*160 MiB are free.*--device-memory"):
        load(folder)
    assert driver["loads"] == 0
    load(folder, device_memory=31)


def test_layers_split_over_two_cards(card, load, compiled, cold, monkeypatch):
    llm = load(compiled, devices=[1, 0])
    assert_close(llm.logits(IDS), cold(IDS))
    assert card["started"] == 4  # each card with its engine
    monkeypatch.setenv("AXLLM_DEVICES", "0,2")
    with pytest.raises(DeviceError, match="no card 2"):
        load(compiled)
    with pytest.raises(InputError, match="different card numbers"):
        load(compiled, devices="0,0")


def test_a_machine_without_a_driver(load, compiled):
    with pytest.raises(DeviceError, match=r"(?s)no driver.*simulator"):
        load(compiled)


def test_axengines_prints_stay_off_stdout(backend, capsys):
    backend().generate("Hello", max_tokens=2)
    assert capsys.readouterr() == ("", "")


def test_host_memory_that_the_driver_did_not_get_is_an_error(card, compiled):
    card["no_host_memory"] = 1
    with pytest.raises(DeviceError, match="Out of memory: axclrtMallocHost"):
        LLM(compiled)


@pytest.mark.parametrize("copy_us", [100, 1000])
def test_the_modelled_link_charges_every_copy_alike(card, load, compiled, copy_us):
    llm = load(compiled)
    card.zero_counts()
    card["copy_us"] = copy_us
    llm.logits(IDS)
    assert card["modelled_ns"] == 1000 * copy_us * card["copies"] + 2 * (card["to_device"] + card["to_host"])
