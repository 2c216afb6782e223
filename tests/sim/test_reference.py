"""Every backend against float32 transformers, whose values tools/record_reference.py recorded."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from axllm import ModelError
from tests.support import assert_close, assert_matches, runs_on, slow, tiny
from tests.support.emulator.models import compile_model

QWEN3_GROUPS = "128:2559:0,512,1024,1536,2048"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_small_checkpoints(backend, reference, family, tmp_path):
    llm = backend(tiny.write_checkpoint(tmp_path / family, family, shards=3))
    for length, recorded in reference[family].items():
        llm.reset()
        assert_matches(llm.logits(tiny.prompt(200)[: int(length)]), recorded, 0.15)


@runs_on("backend", ["sim"], when_slow=["chip", "card", "axengine"])
@pytest.mark.parametrize("longest", [641, pytest.param(2180, marks=slow)])
def test_the_real_model(backend, reference, smol, longest):
    llm, ids = backend(smol, QWEN3_GROUPS), reference["smol"]["prose"] * 3
    for length, recorded in reference["smol"]["top"].items():
        if int(length) <= 129:
            llm.reset()
        if int(length) <= longest:
            assert_matches(llm.logits(ids[: int(length)]), recorded)


@slow
def test_int8_weights(load, reference, smol):
    llm, ids = load(smol, weights="s8"), reference["smol"]["prose"]
    for length in (2, 127, 128, 129, 300):  # through few rows, many rows, and decode
        recorded = reference["smol"]["top"][str(length)]
        logits = llm.logits(ids[:length])
        assert logits.argmax() in recorded["ids"][:2]
        assert_matches(logits, recorded, 0.9)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_int8_weights_on_other_architectures(load, reference, family, tmp_path):
    llm = load(tiny.write_checkpoint(tmp_path / family, family), weights="s8")
    for length, recorded in reference[family].items():
        assert_matches(llm.logits(tiny.prompt(200)[: int(length)]), recorded, 0.4)


def test_beam_search(load, reference, smol):
    llm = load(smol)
    for case in reference["beams"]:
        options = {"beam_width": case["width"], "length_penalty": case["length_penalty"], "n": 2, "max_tokens": 10}
        choices = llm.generate(case["prompt"], **options).choices
        assert choices[0].token_ids == case["tokens"][0]  # the runner-up may differ at a near tie
        sums = [x * len(ids) ** case["length_penalty"] for x, ids in zip(case["scores"], case["tokens"], strict=True)]
        assert [choice.cumulative_logprob for choice in choices] == pytest.approx(sums, abs=0.3)


def test_a_peft_adapter_and_switching(backend, reference, tmp_path):
    llm, ids = backend(rank=8), tiny.prompt(200)[:50]
    a, b = tiny.write_adapter(tmp_path / "a", 1), tiny.write_adapter(tmp_path / "b", 2, rank=2, targets=("q", "v"))
    first = llm.logits(ids, adapter=a)
    assert_matches(first, reference["adapter"]["50"], 0.15)
    assert np.abs(llm.logits(ids, adapter=b) - first).max() > 1
    assert_close(llm.logits(ids, adapter=a), first)
    assert_matches(llm.logits(ids), reference["qwen2"]["50"], 0.15)


def test_the_simulator_names_what_it_cannot_run(load, tmp_path):
    with pytest.raises(ModelError, match="mistral"):
        load(tiny.write_checkpoint(tmp_path / "a", model_type="mistral"))
    with pytest.raises(ModelError, match="yarn"):
        load(tiny.write_checkpoint(tmp_path / "b", rope_scaling={"type": "yarn", "factor": 4.0}))


REAL_AXENGINE = """
import sys, numpy, axllm
with axllm.LLM(sys.argv[1], backend="axengine") as llm:
    numpy.save("logits.npy", [llm.logits(eval(sys.argv[2])[:length]) for length in eval(sys.argv[3])])
"""


@pytest.mark.skipif(not importlib.util.find_spec("axengine"), reason="axengine is not installed")
def test_the_real_axengine_runs_on_the_emulated_driver(driver, smol, reference, tmp_path):
    top, ids = reference["smol"]["top"], reference["smol"]["prose"] * 3
    arguments = [compile_model(smol, tmp_path / "model", QWEN3_GROUPS), str(ids), str([*map(int, top)])]
    done = subprocess.run(
        [sys.executable, "-c", REAL_AXENGINE, *arguments], env=os.environ | driver.environment(), capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    for logits, recorded in zip(np.load("logits.npy"), top.values(), strict=True):
        assert_matches(logits, recorded)
