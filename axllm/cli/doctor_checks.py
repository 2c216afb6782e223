"""The self-test's checks of the driver, of each layer and of the encoders, and what they report."""

import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np

from axllm.api.engine import Engine
from axllm.api.settings import Settings
from axllm.base.errors import AxllmError, InputError, ModelError
from axllm.base.messages import Message
from axllm.base.pictures import open_picture
from axllm.base.tensors import BF16, Array, to_float32
from axllm.device import drivers
from axllm.device.drivers.base import Device
from axllm.device.encoder import Encoder
from axllm.device.layout import Group, Layout, OutputHead
from axllm.device.memory import MIB
from axllm.device.whisper import WhisperSessions
from axllm.model.adapters import open_adapter
from axllm.model.description import Model
from axllm.model.embeddings import open_embeddings
from axllm.model.speech import WhisperFiles
from axllm.runtime.backends import open_encoder
from axllm.runtime.checks import layer_outputs, similarity
from axllm.runtime.inputs import build_mask, recurrent_mask
from axllm.runtime.logits import SoftCap
from axllm.runtime.runner import Runner
from axllm.runtime.slot import Segment
from axllm.sim.encoders import AUDIO_TOWERS, OpenTower, SimulatedEncoder, open_sim_encoder
from axllm.sim.families import open_layer, open_network
from axllm.sim.network import Network
from axllm.sim.sessions import PostSession
from axllm.speech.audio import RATE, log_mel
from axllm.speech.qwen3_asr import AudioEncoder
from axllm.vision.families import Geometry, Tile, read_geometry
from axllm.vision.reader import EncoderOutputs, family_of, why_no_pictures


@dataclass
class Finding:
    check: str
    status: str  # ok, FAILED, note or skipped
    detail: str


def judged(check: str, good: bool, detail: str) -> Finding:
    return Finding(check, "ok" if good else "FAILED", detail)


def agreement(check: str, other: str, score: float, least: float) -> Finding:
    good = score >= least
    how = "agrees with" if good else "differs from"
    return judged(check, good, f"{how} {other} (correlation {score:.4f}; {least} passes)")


def guarded(check: str, run: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """One failure must not hide the other checks."""
    try:
        yield from run()
    except AxllmError as error:
        yield Finding(check, "FAILED", str(error))
    except Exception as error:  # an unknown driver can fail in ways that we did not foresee
        yield Finding(check, "FAILED", f"unexpected {type(error).__name__}: {error}")


_TRIAL_START = """
import contextlib, sys
from axllm.device import drivers
with contextlib.suppress(Exception):  # the doctor meets the same error, and reports it
    for device in drivers.open_devices([0] if sys.argv[1] == "card" else []):
        device.close()
print("axllm survived")
"""
_START_SECONDS = 120


def check_drivers() -> Generator[Finding, None, bool]:
    """Returns whether this process can start them and survive."""
    found = drivers.find_drivers()
    if not found:
        yield Finding("driver", "note", f"{drivers.missing_driver()} The simulator needs none.")
    all_start = True
    for kind, directory in found.items():
        yield Finding("driver", "note", f"{kind} libraries in {directory}")
        if problem := _fatal_start(kind):
            all_start = False
            yield Finding(kind, "FAILED", problem)
        else:
            yield from guarded(kind, lambda: _devices(kind, directory))  # noqa: B023 (it is run at once)
    return all_start


def _fatal_start(kind: str) -> str | None:
    """Start the driver in a process of its own first: one that crashes or hangs would take the report with it."""
    command = [sys.executable, "-c", _TRIAL_START, kind]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return f"The driver did not start within {_START_SECONDS} seconds. Cycle the power."
    if "axllm survived" in done.stdout:
        return None
    how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    printed = (done.stdout + done.stderr).strip().splitlines()
    last_words = f" It last printed: {printed[-1]}" if printed else ""
    return f"The driver ended the program as it started ({how}).{last_words}"


def _devices(kind: str, directory: Path) -> Iterator[Finding]:
    from axllm.device.drivers.card import count_cards

    choices = [[index] for index in range(count_cards(directory))] if kind == "card" else [[]]
    if not choices:
        yield Finding("card", "FAILED", "The driver lists no card. Check that it is seated and powered.")
    for choice in choices:
        (device,) = drivers.open_devices(choice)
        try:
            with device.borrowed():
                free, copies = device.free_memory(), _memory(device)
            memory = "free memory unknown" if free is None else f"{free // MIB} MiB free"
            yield Finding(device.name, "note", f"driver {device.version}, {memory}")
            yield copies
        finally:
            device.close()


def _memory(device: Device) -> Finding:
    source, target = device.allocate(4096, output=True), device.allocate(4096, output=False)
    data = np.random.default_rng().integers(0, 256, 4096, np.uint8)
    device.write(source, 0, data)
    if not np.array_equal(device.read(source, 0, 4096), data):
        return judged("memory", False, "Data that was written did not come back: the driver drops flushes or copies.")
    device.zero(target)
    device.copy(target, 512, source, 1024, 512)
    if not np.array_equal(device.read(target, 0, 1536), np.pad(data[1024:1536], 512)):
        return judged("memory", False, "A copy within the device was lost or misplaced: the driver drops row copies.")
    return judged("memory", True, "data reaches the device's memory and comes back unchanged")


_MATCHES = 0.95  # int4 weights stay above this; other weights fall far below
_OUTLIER = 10  # times the other layers' usual error
_CHUNK = 1  # the reference layers' prefill group


def check_reference(engine: Engine, checkpoint: Model) -> Iterator[Finding]:
    """Names what diverges first from the checkpoint, if anything.

    Each reference layer gets the device's own input, so errors do not add up from layer to layer.
    Only one is in memory at a time.
    """
    runner, layout = engine.runner, engine.layout
    if not checkpoint.weights:
        raise ModelError("--reference must be a Hugging Face checkpoint, not a compiled model.")
    network = open_network(checkpoint)
    sizes = (network.shape.hidden, network.vocab)
    if sizes != (layout.hidden, len(runner.embeddings)) or not _same_kinds(checkpoint, layout):
        raise ModelError(f"{checkpoint.name} has other sizes than the compiled model.")
    ids = engine.sample_ids(min(12, layout.limit))
    outputs = layer_outputs(runner.stack, lambda: runner.fill(runner.new_slot(), ids))

    embeddings = open_embeddings(checkpoint, layout.hidden, None, layout.per_layer_width)
    x = runner.embeddings[ids].astype(BF16)
    scores = {"the embedding file": similarity(x, embeddings[ids])}
    per_layer, expected = runner.embeddings.per_layer(ids, x), embeddings.per_layer(ids, x)
    if per_layer is not None and expected is not None:
        scores["the per-layer input"] = similarity(per_layer, expected)
    for index, found in enumerate(outputs):
        feed = _feed(runner, network, index, ids, x)
        if per_layer is not None:
            feed["per_layer_input"] = per_layer[index][None]
        scores[f"layer {index}"], x = _score_layer(runner, network, index, feed, found), found
    if layout.head is OutputHead.LOGITS and np.isfinite(to_float32(x)).all():
        logits = to_float32(PostSession(network)(x[-1:])[0, : runner.vocab])
        if limit := checkpoint.host_steps.soft_cap:
            logits = SoftCap(limit).apply(logits)
        scores["the post model"] = similarity(logits, runner.logits())

    usual = float(np.median([1 - score for score in scores.values()]))
    for name, score in scores.items():
        if score < _MATCHES or 1 - score > max(_OUTLIER * usual, 0.005):
            raise ModelError(
                f"The first to diverge from the checkpoint is {name} (correlation {score:.3f}). "
                "If the other checks pass, its conversion is at fault, not the runtime."
            )
    yield Finding("reference", "ok", f"every layer matches the checkpoint (at least {min(scores.values()):.4f})")


def _same_kinds(checkpoint: Model, layout: Layout) -> bool:
    theirs = [(kind.recurrent, kind.kv_source) for kind in checkpoint.layer_kinds]
    return theirs == [(spec.state_bytes is not None, spec.kv_source) for spec in layout.specs]


def _feed(runner: Runner, network: Network, index: int, ids: list[int], x: Array) -> dict[str, Array]:
    """A reference layer's inputs for the tokens as one chunk. Caches and states that are left out are blank."""
    kind, count = network.model.layer_kinds[index], len(ids)
    feed = {"input": x[None], "indices": np.arange(count, dtype=np.uint32)[None]}
    if kind.recurrent:
        feed["mask"] = recurrent_mask(count, count)
    else:
        feed["mask"] = build_mask(Group(_CHUNK, count, 0), kind.window, [Segment(runner.new_slot(), ids)])
    if kind.kv_source is not None:
        feed["K_cache"], feed["V_cache"] = runner.stack.read_rows(kind.kv_source, 0, count)[:, None]
    return feed


def _score_layer(runner: Runner, network: Network, index: int, feed: dict[str, Array], found: Array) -> float:
    """The lowest correlation of the device's output, K and V with the reference's. 0 if their sizes differ."""
    count, width = len(found), runner.layout.specs[index].kv_width
    session = open_layer(network, index, [(1, count), (count, 0)])
    inputs = {}
    for name, shape, dtype, _ in session.get_inputs(_CHUNK):
        inputs[name] = np.ascontiguousarray(feed.get(name, np.zeros(shape)), dtype)
        if inputs[name].shape != shape:
            return 0.0
    with np.errstate(all="ignore"):
        keys, values, expected = (output[0] for output in session.run(None, inputs, shape_group=_CHUNK))
    if width and keys.shape[-1] != width:
        return 0.0
    # What the layer adds, row by row: the residual stream, or one huge row, would drown a fault.
    added = (to_float32(rows) - to_float32(feed["input"][0]) for rows in (expected, found))
    scores = [float(np.median(list(map(similarity, *added))))]
    if width:
        scores += map(similarity, (keys, values), runner.stack.read_rows(index, 0, count))
    return min(scores)


ENCODER_REFERENCE = "encoder's reference"
_ENCODER_MATCHES = 0.9  # a build's weights are rounded to 8 or 16 bits, and the errors add up over a whole model


def _hum(seconds: int, pitch: float, bands: int) -> Array:
    """The features of a tone that swells and fades. A pitch of 0 is silence."""
    time = np.arange(seconds * RATE) / RATE
    return log_mel((0.3 * np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * time)).astype(np.float32), bands)


def _opening(files: WhisperFiles, sessions: WhisperSessions) -> Array:
    """The logits after each of a transcript's first tokens."""
    task = [next(iter(files.languages.values())), files.transcribe] if files.languages else []
    tokens = [files.sot, *task, files.no_timestamps]
    return np.stack([sessions.step(token, offset) for offset, token in enumerate(tokens)])


def check_whisper(files: WhisperFiles, sessions: WhisperSessions) -> Iterator[Finding]:
    """A tone, silence, and the tone again."""
    results = []
    for pitch in (440, 0, 440):
        mel, began = _hum(30, pitch, files.bands), perf_counter()
        sessions.encode(mel)
        encoded = perf_counter()
        results.append(_opening(files, sessions))
        step_time = (perf_counter() - encoded) / len(results[-1])
    tone, silence, again = results
    opens = all(np.isfinite(logits).all() and logits[0].argmax() > files.eot for logits in results)
    yield judged("speech", opens, f"a transcript {'opens' if opens else 'does not open'} with a control token")
    differs = not np.array_equal(tone, silence)
    yield judged("hand-over", differs, f"the decoder {'tells' if differs else 'cannot tell'} a tone from silence")
    yield agreement("a later window", "the same sound heard first", similarity(tone, again), 0.999)
    yield Finding("call time", "note", f"encoder, once a window: {1000 * (encoded - began):.1f} ms")
    yield Finding("call time", "note", f"decoder, once a token: {1000 * step_time:.1f} ms")


def check_whisper_reference(files: WhisperFiles, sessions: WhisperSessions, name: str) -> Iterator[Finding]:
    from axllm.sim.whisper import SimWhisper

    original = Settings().find(name, wants_speech=True)
    sizes = (files.vocab, files.width, files.layers)
    if not (isinstance(original, WhisperFiles) and original.weights):
        raise InputError(f"{name} is not a Whisper checkpoint.")
    if (original.vocab, original.width, original.layers) != sizes:
        raise InputError(f"{name} is a Whisper of another size.")
    mel = _hum(30, 440, files.bands)
    with closing(SimWhisper(original.folder)) as simulator:
        sessions.encode(mel)
        simulator.encode(mel)
        score = similarity(_opening(files, sessions), _opening(files, simulator))
    yield agreement("reference", "the checkpoint", score, _ENCODER_MATCHES)


def check_audio_encoders(engine: Engine) -> Iterator[Finding]:
    """Qwen3-ASR's. A tone, silence, and the tone again."""
    encoder = AudioEncoder(engine.runner.stack.encoders, engine.layout.hidden, engine.model)
    began = perf_counter()
    tone, silence, again = (encoder.encode(_hum(1, pitch, 128)).astype(np.float32) for pitch in (440, 0, 440))
    seconds = (perf_counter() - began) / 3
    differs = bool(np.isfinite(tone).all()) and not np.array_equal(tone, silence)
    yield judged("speech", differs, f"the audio encoders {'tell' if differs else 'cannot tell'} a tone from silence")
    yield agreement("a later window", "the same sound heard first", similarity(tone, again), 0.999)
    yield Finding("call time", "note", f"audio encoders, once a window: {1000 * seconds:.1f} ms")


def check_audio_reference(engine: Engine, checkpoint: Model) -> Iterator[Finding]:
    if not (checkpoint.weights and checkpoint.audio):
        yield Finding(ENCODER_REFERENCE, "skipped", f"{checkpoint.name} has no audio encoder to compare with")
        return
    hidden = engine.layout.hidden
    ours = AudioEncoder(engine.runner.stack.encoders, hidden, engine.model)
    theirs = AudioEncoder([_simulated(checkpoint, hidden, tower) for tower in AUDIO_TOWERS], hidden, checkpoint)
    mel = _hum(min(ours.seconds, 8), 440, 128)  # rows attend within stretches of 8 seconds
    score = similarity(ours.encode(mel), theirs.encode(mel))
    yield agreement(ENCODER_REFERENCE, "the checkpoint", score, _ENCODER_MATCHES)


def _simulated(checkpoint: Model, hidden: int, tower: OpenTower) -> Encoder:
    return SimulatedEncoder(checkpoint, hidden, lambda rows, start, end: None, tower)


def _ramps() -> Array:
    """A picture in which every colour runs another way, so that swapped colours or axes show."""
    down, across = np.indices((256, 256), np.uint8)
    return np.dstack((down, across, down ^ across))


def _first_tile(engine: Engine, pixels: Array) -> Tile:
    """By way of a chat, which also tries the template, the tokenizer and the room in the context."""
    chat = engine.requests.render([Message("user", (open_picture(pixels),))], engine.options({}))
    return next(iter(chat.tiles.values()))


def _geometry(model: Model, encoder: Encoder) -> Geometry:
    family = family_of(model)
    assert model.vision and family
    return read_geometry(family, encoder.tensors, model.vision.size)


def _picture_rows(model: Model, encoder: Encoder, tile: Tile) -> Array:
    """(outputs, tokens, H), and never from a cache."""
    return to_float32(EncoderOutputs(encoder, _geometry(model, encoder)).prepare(tile, None)())


def check_image_encoder(engine: Engine) -> Iterator[Finding]:
    """A pattern, plain grey, and the pattern again."""
    model = engine.model
    assert model.vision
    if reason := why_no_pictures(model, engine.layout):
        yield Finding("pictures", "skipped", reason)
        return
    for other in model.vision.encoders:
        if other != model.vision.encoder:
            yield Finding("another encoder", "skipped", f"{other.name} is not in use; --encoder chooses and tests it")
    encoder = open_encoder(model, engine.runner.stack)
    encoder.load()
    tiles = [_first_tile(engine, pixels) for pixels in (_ramps(), np.full_like(_ramps(), 128), _ramps())]
    began = perf_counter()
    pattern, grey, again = (_picture_rows(model, encoder, tile) for tile in tiles)
    seconds = (perf_counter() - began) / len(tiles)
    differs = not any(map(np.array_equal, pattern, grey))
    yield judged("pictures", differs, f"the image encoder {'tells' if differs else 'cannot tell'} a pattern from grey")
    yield agreement("a later picture", "the same picture seen first", min(map(similarity, pattern, again)), 0.999)
    yield Finding("call time", "note", f"image encoder, once for {len(pattern[0])} tokens: {1000 * seconds:.1f} ms")


def check_image_reference(engine: Engine, checkpoint: Model) -> Iterator[Finding]:
    if not (checkpoint.weights and checkpoint.vision):
        yield Finding(ENCODER_REFERENCE, "skipped", f"{checkpoint.name} has no image encoder to compare with")
        return
    if reason := why_no_pictures(checkpoint, None):
        yield Finding(ENCODER_REFERENCE, "skipped", reason)
        return
    encoder, tile = open_encoder(engine.model, engine.runner.stack), _first_tile(engine, _ramps())
    geometry = _geometry(engine.model, encoder)
    checkpoint = replace(checkpoint, vision=replace(checkpoint.vision, size=(geometry.width, geometry.height)))
    original = _simulated(checkpoint, engine.layout.hidden, open_sim_encoder)
    theirs = _geometry(checkpoint, original)
    if (theirs.width, theirs.height, theirs.tokens) != (geometry.width, geometry.height, geometry.tokens):
        yield Finding(ENCODER_REFERENCE, "skipped", "the checkpoint's image encoder takes pictures of another size")
        return
    found, expected = _picture_rows(engine.model, encoder, tile), _picture_rows(checkpoint, original, tile)
    if len(found) != len(expected):
        raise ModelError(f"The image encoder has {len(found)} outputs, but the checkpoint's has {len(expected)}.")
    yield agreement(ENCODER_REFERENCE, "the checkpoint", min(map(similarity, found, expected)), _ENCODER_MATCHES)


def check_adapter(engine: Engine, name: str) -> Iterator[Finding]:
    runner, ids = engine.runner, engine.sample_ids(4)
    slot = runner.new_slot(open_adapter(name, engine.adapters, engine.layout.layers))
    last = layer_outputs(runner.stack, lambda: runner.fill(slot, ids))[-1]
    good = bool(np.isfinite(to_float32(last)).all())
    yield judged("adapter", good, f"{name} {'loads and runs' if good else 'gives values that are not numbers'}")
