"""`axllm doctor`. Each check settles an assumption that only a board can; docs/drivers.md lists them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from time import perf_counter

import numpy as np

from axllm.api.engine import Engine
from axllm.api.settings import Settings
from axllm.api.transcriber import TRANSCRIBER_SETTINGS, Transcriber
from axllm.base.errors import InputError
from axllm.cli import terminal
from axllm.cli.describe import versions
from axllm.cli.doctor_checks import (
    ENCODER_REFERENCE,
    Finding,
    agreement,
    check_adapter,
    check_audio_encoders,
    check_audio_reference,
    check_drivers,
    check_image_encoder,
    check_image_reference,
    check_reference,
    check_whisper,
    check_whisper_reference,
    guarded,
    judged,
)
from axllm.cli.doctor_host import check_host
from axllm.cli.flags import Flags
from axllm.device.drivers import find_drivers
from axllm.device.drivers.library import compiled
from axllm.device.layout import Layout, OutputHead, PassShape
from axllm.device.stack import Shortcut
from axllm.model.speech import WhisperFiles
from axllm.runtime import checks
from axllm.runtime.checks import AGREES, kind_checks, similarity
from axllm.runtime.runner import Runner
from axllm.speech.whisper import Whisper

_THROUGH_AXENGINE = """
import ast, sys, numpy, axllm
model, settings, ids, target = ast.literal_eval(sys.argv[1])
try:
    with axllm.LLM(model, backend="axengine", **settings) as llm:
        numpy.save(target, llm.logits(ids))
except axllm.AxllmError as error:
    sys.exit(str(error).replace("\\n", " "))
"""

_ON_SIMULATOR = Finding("simulator", "note", "this is a checkpoint, so it runs on the CPU and not on an NPU")
_SHORTCUTS = {
    Shortcut.ROWS_IN_PLACE: (
        "a decode step writes K and V straight into the cache",
        "K and V are copied into the cache",
    ),
    Shortcut.ONE_STREAM: ("a decode step queues its layers and waits once", "the host waits for each layer"),
}


def doctor(flags: Flags) -> int:
    if flags.reference and not flags.model:
        raise InputError("--reference needs a compiled MODEL to compare.")
    findings = []
    for finding in examine(flags.model, Settings(**flags.settings()), flags.reference):
        findings.append(finding)
        if not flags.json:
            terminal.say(f"{finding.status:8}{finding.check:26}{' '.join(finding.detail.splitlines())}\n")
    good = all(finding.status != "FAILED" for finding in findings)
    if flags.json:
        terminal.print_json({"ok": good, "verdict": conclusion(findings), "checks": list(map(asdict, findings))})
    else:
        terminal.say(f"\n{conclusion(findings)}\n")
    return int(not good)


def examine(name: str | None, settings: Settings, reference: str | None) -> Iterator[Finding]:
    yield Finding("versions", "note", ", ".join(f"{key} {value}" for key, value in versions().items()))
    yield _pass_loop()
    drivers_start = yield from check_drivers()
    if drivers_start and find_drivers():  # the simulator keeps the CPU busy, and so at full speed
        yield from check_host()
    if name and not drivers_start:
        yield Finding("load", "skipped", "it needs a driver that starts")
    elif name:
        yield from guarded("load", lambda: _model(name, replace(settings, skip_check=True), reference))


def _pass_loop() -> Finding:
    if compiled("axllm_replay"):
        return Finding("pass loop", "note", "in C: a pass's driver calls are one call from Python")
    cure = "Install a C compiler, and then axllm again with pip's --no-cache-dir."
    return Finding("pass loop", "note", f"in Python, which is slower, above all beside a busy thread. {cure}")


def _model(name: str, settings: Settings, reference: str | None) -> Iterator[Finding]:
    if isinstance(settings.find(name), WhisperFiles):
        yield from _whisper(name, settings, reference)
        return
    engine = Engine(name, settings, embeds=None)
    runner, stack = engine.runner, engine.runner.stack  # no request is ever submitted, so the cache is ours
    ids, logits = engine.sample_ids(min(24, runner.layout.limit)), None
    with closing(engine):
        where = f"{stack.device} ({stack.backend})"
        yield Finding("load", "ok", f"{runner.layout.layers} layers on {where} in {engine.load_time:.1f} s")
        if not engine.model.compiled:
            yield _ON_SIMULATOR
        if engine.model.embeds:
            yield Finding("embeddings", "note", "this model gives vectors, and no replies")
        yield _limits(runner.layout)
        yield from guarded("layer kinds", lambda: _layer_kinds(runner, ids[:4]))
        if stack.needs_check:
            yield from guarded("hand-over", lambda: _hand_over(engine))
        yield from guarded("prefill against decode", lambda: _groups(engine))
        yield from guarded("masks", lambda: _masks(runner))
        if cap := runner.soft_cap:
            yield Finding("soft cap", "ok", f"the {cap.applied_by} caps the logits at {cap.limit:g}")
        for adapter in engine.adapters:
            yield from guarded("adapter", partial(check_adapter, engine, adapter))
        yield from _times(runner)
        if reference:
            yield from guarded("reference", lambda: check_reference(engine, Settings().locate(reference)))
        yield from _encoders(engine, reference)
        if stack.needs_check and runner.layout.head is OutputHead.LOGITS:
            runner.fill(runner.new_slot(), ids)
            logits = runner.logits(padded=True)
    if stack.needs_check and not engine.model.hears:
        yield _against_axengine(name, settings, ids, logits)


def _encoders(engine: Engine, reference: str | None) -> Iterator[Finding]:
    if engine.model.hears:
        yield from guarded("speech", lambda: check_audio_encoders(engine))
    elif engine.model.vision:
        yield from guarded("pictures", lambda: check_image_encoder(engine))
    if reference and (engine.model.hears or "image" in engine.input_modalities):
        compare = check_audio_reference if engine.model.hears else check_image_reference
        yield from guarded(ENCODER_REFERENCE, lambda: compare(engine, Settings().locate(reference)))


def _whisper(name: str, settings: Settings, reference: str | None) -> Iterator[Finding]:
    began = perf_counter()
    with Transcriber(name, **{key: getattr(settings, key) for key in TRANSCRIBER_SETTINGS}) as ears:
        assert isinstance(ears.recognizer, Whisper)
        files, sessions = ears.recognizer.files, ears.recognizer.sessions  # nothing is transcribed, so they are ours
        where = f"{sessions.device} ({sessions.backend})"
        yield Finding("load", "ok", f"Whisper on {where} in {perf_counter() - began:.1f} s")
        if not files.compiled:
            yield _ON_SIMULATOR
        yield from guarded("speech", lambda: check_whisper(files, sessions))
        if reference:
            yield from guarded("reference", lambda: check_whisper_reference(files, sessions, reference))


def _limits(layout: Layout) -> Finding:
    detail = f"a chat can hold {layout.limit} tokens"
    if not layout.prefill_limit:
        detail += "; this build reads every prompt one token at a time"
    elif layout.prefill_limit < layout.limit:
        detail += f"; past {layout.prefill_limit}, a prompt is read one token at a time"
    return Finding("limits", "note", detail)


def _layer_kinds(runner: Runner, ids: list[int]) -> Iterator[Finding]:
    """All are tried on the fastest route first, since one slower route can hide two faults."""
    results = [(check, check.passes(runner, ids)) for check in kind_checks(runner.layout)]
    for check, passed in results:
        if passed:
            yield Finding(check.name, "ok", check.if_passed)
            continue
        runner.stack.fall_back(check.fault)
        runner.stack.zero_rows()
        if check.passes(runner, ids):
            yield Finding(check.name, "note", f"{check.if_failed} axllm takes a slower route, which works.")
        else:
            yield Finding(check.name, "FAILED", check.if_failed)


def _hand_over(engine: Engine) -> Iterator[Finding]:
    stack = engine.runner.stack
    fastest = stack.route
    problems = engine.check_device()
    yield Finding("hand-over", "ok" if stack.route == fastest else "note", stack.route)
    for shortcut, (if_used, if_unused) in _SHORTCUTS.items():
        if shortcut in stack.shortcuts:
            yield Finding(shortcut.value, "ok", if_used)
        elif shortcut in problems:
            yield Finding(shortcut.value, "note", f"{if_unused}, which is a little slower. {problems[shortcut]}")
        else:
            yield Finding(shortcut.value, "skipped", if_unused)


def _group_name(shape: PassShape) -> str:
    return f"{'prefill' if shape.rows > 1 else 'decode'}, history {shape.history}"


def _groups(engine: Engine) -> Iterator[Finding]:
    """Every group is run with as long a history as it takes."""
    runner, limit = engine.runner, engine.layout.limit
    ids, slot = engine.sample_ids(limit), runner.new_slot()
    for shape in sorted(engine.layout.shapes(), key=lambda shape: shape.history):
        is_decode = shape.rows == 1
        count = min(4, limit) if is_decode else min(4, limit, shape.rows)
        held = min(shape.history - count if is_decode else shape.history, limit - count)
        slot.truncate(held)
        runner.fill(slot, ids[runner.states.settle(slot) : held])
        chunk = runner.costs.chunk(held) if is_decode else shape
        score = checks.prefill_against_decode(runner, slot, ids[held : held + count], chunk)
        other = "reading token by token" if not is_decode else "reading in chunks" if chunk else "a second run"
        yield agreement(_group_name(shape), other, score, AGREES)


def _masks(runner: Runner) -> Iterator[Finding]:
    hidden = checks.gaps_stay_hidden(runner)
    if hidden is not None:
        effect = "have no effect" if hidden else "change the result, so replies will run one after the other"
        yield judged("masks with gaps", hidden, f"tokens that are hidden from the model {effect}")
    apart = checks.branches_stay_apart(runner)
    if apart is None:
        yield Finding("masks with branches", "skipped", "this build cannot try several replies in one call")
    else:
        effect = "stay apart" if apart else "mix, so replies will take turns"
        yield judged("masks with branches", apart, f"several replies in one call {effect}")


def _times(runner: Runner) -> Iterator[Finding]:
    for shape in [*runner.layout.shapes(), None]:
        if seconds := runner.costs.measured(shape):
            what = _group_name(shape) if shape else "post model, once a token"
            per_layer = f", {1000 * seconds / runner.layout.layers:.2f} ms a layer" if shape else ""
            yield Finding("call time", "note", f"{what}: {1000 * seconds:.1f} ms{per_layer}")


def _against_axengine(name: str, settings: Settings, ids: list[int], logits: np.ndarray | None) -> Finding:
    """In a process of its own, since axengine never gives memory back."""
    check = "native against axengine"
    if logits is None:
        return Finding(check, "skipped", "this build gives no logits to compare")
    if settings.device_memory:
        return Finding(check, "skipped", "it needs all layers loaded")
    if not find_spec("axengine"):
        return Finding(check, "skipped", "the vendor's Python package is not installed; axllm does not need it")
    given = {key: getattr(settings, key) for key in ("build", "devices", "trust_remote_code")}
    with tempfile.TemporaryDirectory() as folder:
        given |= {"tokenizer": settings.tokenizer and os.fspath(settings.tokenizer), "cache_dir": folder}
        target = os.path.join(folder, "logits.npy")
        command = [sys.executable, "-c", _THROUGH_AXENGINE, repr((name, given, ids, target))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not os.path.exists(target):
            cause = (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1]
            return Finding(check, "skipped" if "cannot be used" in cause else "FAILED", cause)
        score = similarity(np.load(target), logits)
    return agreement(check, "the vendor's Python package", score, 0.99)


_BRANCHES = "masks with branches"  # axllm checks this itself on first use, and has a slower way
_COMMANDS = {"speech": "transcribe MODEL FILE", "embeddings": "embed MODEL FILE"}  # by a line that only they get


def conclusion(findings: Sequence[Finding]) -> str:
    """The report's last line: whether the device is ready, and what to do next."""
    failed = {finding.check for finding in findings if finding.status == "FAILED"}
    checked = {finding.check for finding in findings}
    command = next((command for check, command in _COMMANDS.items() if check in checked), "chat MODEL")
    if failed == {_BRANCHES}:
        return (
            f"Ready to {command.split()[0]}. One check failed, but it only makes n and beams slower. "
            "Please send us this report."
        )
    if failed:
        return f"Not ready. {_first_cause(failed - {_BRANCHES})}"
    if "simulator" in checked:
        return (
            "The model works on the simulator, which uses the CPU. To test an NPU, name a compiled model. "
            f"To use this one: axllm {command}"
        )
    if "load" in checked:
        return f"Ready. The model passed every check that was run on this device. Next: axllm {command}"
    if "memory" in checked:
        return "The driver works. No model was tested. Next: axllm doctor MODEL"
    return "No NPU can be used here, since no driver was found. Hugging Face checkpoints still run on the simulator."


def _first_cause(failed: set[str]) -> str:
    """An earlier fault explains the later ones, so only the earliest is named."""
    if failed & {"chip", "card"}:
        return "The driver was found, but could not open the NPU. The first FAILED line says why."
    if "memory" in failed:
        return "The driver loses data in the NPU's memory. Reboot, update the driver, and send us this report."
    if "load" in failed:
        return "The model did not load. The line marked FAILED says why."
    if "shared KV" in failed:
        return "This device computes the model's shared layers wrongly. Use another model, and send us this report."
    if failed <= {"reference", ENCODER_REFERENCE}:
        return "The model runs, but could not be matched with its checkpoint. See the line marked FAILED."
    if failed <= {"pictures", "a later picture", ENCODER_REFERENCE}:
        return "Text works, but pictures do not. The first FAILED line says why."
    if failed == {"adapter"}:
        return "The model runs, but not with every adapter. The line marked FAILED says why."
    if failed == {"native against axengine"}:
        return "The vendor's Python package did not confirm axllm's results. Please send us this report."
    return (
        "The model loads, but its results are wrong or a call failed. Try --backend axengine, and send us this report."
    )
