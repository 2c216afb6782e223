"""`axllm inspect`: the facts about a model. `doctor` and `bench` report some of them too."""

import math
import os
import platform
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from textwrap import indent
from typing import Any

import axllm
from axllm.api.engine import Engine
from axllm.api.settings import Settings
from axllm.base.errors import DeviceError, ModelError
from axllm.base.tensors import BF16
from axllm.chat.loading import load_text
from axllm.cli import terminal
from axllm.cli.flags import Flags
from axllm.device.block import Wiring
from axllm.device.contract import check_build, model_headers
from axllm.device.encoder import read_encoder_header
from axllm.device.layout import Layout, OutputHead
from axllm.device.memory import MIB
from axllm.model.axmodel import Header, Tensor, read_axmodel
from axllm.model.description import Model
from axllm.model.embeddings import open_embeddings
from axllm.model.encoder_files import VisionFiles
from axllm.model.speech import WhisperFiles


def inspect(flags: Flags) -> None:
    """If the model's name is one .axmodel, describe that file too, even if it belongs to no model."""
    path = Path(os.path.expanduser(flags.model))
    facts = _one_file(path) if path.suffix == ".axmodel" and os.path.isfile(path) else {}
    try:
        with terminal.progress_bar("Loading") as progress:
            facts |= _whole_model(
                flags.model, replace(Settings(**flags.settings()), skip_check=True, progress=progress)
            )
    except ModelError as error:
        if not facts:
            raise
        facts["not_loaded"] = str(error)
    if flags.json:
        terminal.print_json(facts)
    else:
        labels = (key.replace("_", " ").replace(" mib", " (MiB)") for key in facts)
        texts = (describe_groups(value) if key == "groups" else _in_words(value) for key, value in facts.items())
        terminal.print_table(("", ""), zip(labels, texts, strict=True))


def describe_groups(tables: list[dict[str, Any]]) -> str:
    lines = []
    for table in tables:
        histories: dict[int, list[int]] = {}  # by the chunk's size
        for group in table["prefill"]:
            histories.setdefault(group["chunk"], []).append(group["history"])
        parts = [f"decode on {_in_words(table['decode'])}"]
        parts += [f"{rows} rows on {_in_words(sizes)}" for rows, sizes in histories.items()]
        if table["sliding_window"]:
            parts.append(f"window {table['sliding_window']}")
        lines.append(f"{len(table['layers'])} layers: {'; '.join(parts)}")
    return "\n".join(lines)


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(_labelled(key, item) for key, item in value.items())
    if isinstance(value, list):
        if len(value) > 3 and isinstance(value[0], str):
            return f"{value[0]} … {value[-1]}"
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)


def _labelled(key: str, value: Any) -> str:
    label, text = key.replace("_", " "), _in_words(value)
    return f"{label}:\n{indent(text, '  ')}" if isinstance(value, dict) else f"{label}: {text}"


def versions() -> dict[str, str]:
    found = {"axllm": axllm.__version__, "python": platform.python_version(), "system": platform.platform()}
    for package in ("numpy", "ml_dtypes", "tokenizers", "numba", "llguidance", "axengine"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def group_tables(layout: Layout) -> list[dict[str, Any]]:
    return [
        {
            "layers": [layer for layer, of in enumerate(layout.type_of) if of == number],
            "sliding_window": layer_type.window or None,
            "decode": [group.history for group in layer_type.groups if group.rows == 1],
            "prefill": [
                {"chunk": group.rows, "history": group.history} for group in layer_type.groups if group.rows > 1
            ],
        }
        for number, layer_type in enumerate(layout.layer_types)
    ]


def _one_file(path: Path) -> dict[str, Any]:
    header = read_axmodel(path)
    facts: dict[str, Any] = {"file": str(path), "size_mib": _mib(path.stat().st_size)}
    if header is None:
        return facts | {"tensors": "unknown: the file is encrypted or not an .axmodel"}
    return facts | {
        "compiled": _compiled(header),
        "shape_groups": len(header.signature),
        "inputs": {tensor.name: _tensor(tensor) for group in header.signature for tensor in group.inputs},
        "outputs": {tensor.name: _tensor(tensor) for group in header.signature for tensor in group.outputs},
    }


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype or 'unknown type'} {list(tensor.shape)}"


def _compiled(header: Header) -> dict[str, Any]:
    facts = {"chip": header.chip, "npu_cores": header.npu_cores, "pulsar2": header.compiler}
    return {key: value or "unknown" for key, value in facts.items()}


def _whole_model(name: str, settings: Settings) -> dict[str, Any]:
    model = settings.find(name)
    if isinstance(model, WhisperFiles):
        return _whisper(model)
    facts = _from_files(model)
    if model.hears:
        facts["speech"] = "qwen3-asr"
        facts |= {path.stem: _one_file(path) for path in model.encoders}
    headers = model_headers(model) if model.compiled else {}
    if model.vision:
        facts["vision"] = _vision(model, model.vision)
    if 0 in headers:
        facts["compiled"] = _compiled(headers[0])
    try:
        engine = Engine(name, settings, embeds=None)
    except DeviceError as error:
        return _without_device(facts, model, headers, settings, error)
    with closing(engine):
        layout = engine.layout
        facts["tokenizer"] |= {"tokens": engine.tokenizer.size, "stop_ids": engine.stop_ids}
        facts["memory_mib"] |= _context_memory(layout)
        if engine.device_memory:
            facts["memory_mib"]["device_total"] = _mib(engine.device_memory)
        return facts | {"backend": engine.backend, "device": engine.device} | _from_layout(model, layout)


def _whisper(model: WhisperFiles) -> dict[str, Any]:
    """From the files alone."""
    facts: dict[str, Any] = {
        "model": model.name,
        "folder": str(model.folder),
        "speech": "whisper",
        "languages": " ".join(sorted(model.languages)) or "en",
        "mel_bands": model.bands,
        "layers": model.layers,
        "hidden_size": model.width,
        "vocabulary": model.vocab,
        "context_limit": model.context,
        "memory_mib": {"weights": _mib(sum(path.stat().st_size for path in (*model.compiled, *model.weights)))},
    }
    if model.encoder and model.decoder:
        return facts | {"encoder": _one_file(model.encoder), "decoder": _one_file(model.decoder)}
    return facts | {"files": {"checkpoint": [path.name for path in model.weights]}}


def _vision(model: Model, vision: VisionFiles) -> dict[str, Any]:
    """From the files alone: the encoder is not loaded, so the device's total leaves it out."""
    facts: dict[str, Any] = {"family": vision.family}
    if vision.encoder:
        facts |= {"encoder": vision.encoder.name, "size_mib": _mib(vision.encoder.stat().st_size)}
    if others := [path.name for path in vision.encoders if path != vision.encoder]:
        facts["other_encoders"] = ", ".join(others)
    if vision.problem:
        return facts | {"problem": vision.problem}
    try:
        if vision.encoder:
            header = read_encoder_header(vision.encoder, model.chip)
            tensors = header.signature[0] if header else None
        else:
            from axllm.sim.encoders import open_sim_encoder

            tensors = open_sim_encoder(model).tensors
    except ModelError as error:
        return facts | {"problem": str(error)}
    if tensors is None:
        return facts | {"tensors": "unknown: the file is encrypted or not an .axmodel"}
    for side, listed in (("inputs", tensors.inputs), ("outputs", tensors.outputs)):
        facts[side] = ", ".join(f"{tensor.name} {_tensor(tensor)}" for tensor in listed)
    return facts | {"rows_per_call": math.prod(tensors.outputs[0].shape[:-1])}


def _without_device(
    facts: dict[str, Any], model: Model, headers: dict[int, Header], settings: Settings, error: DeviceError
) -> dict[str, Any]:
    """Add to `facts` what the files' headers tell."""
    layout = check_build(model, headers, settings.max_context)
    tokenizer, _, stop_ids = load_text(model, None, settings.trust_remote_code)
    facts["tokenizer"] |= {"tokens": tokenizer.size, "stop_ids": sorted(stop_ids)}
    if layout is None:
        return facts | {"not_loaded": f"Only a driver can read the shapes in these files. {error}"}
    buffers = Wiring(layout).buffer_sizes({layer: header.signature for layer, header in headers.items()})
    needed = sum(path.stat().st_size for path in model.compiled) + sum(size for size, _ in buffers.values())
    facts["memory_mib"] |= _context_memory(layout) | {"device_at_least": _mib(needed)}
    return facts | _from_layout(model, layout) | {"not_loaded": str(error)}


def _from_layout(model: Model, layout: Layout) -> dict[str, Any]:
    return {
        "hidden_size": layout.hidden,
        "kv_width": max(spec.kv_width for spec in layout.specs),
        "vocabulary": len(open_embeddings(model, layout.hidden, layout.logit_count)),
        "context_limit": layout.limit,
        "prefill_limit": layout.prefill_limit,
        "greedy_only": layout.head is OutputHead.BEST_TOKEN,
        "lora_inputs": bool(layout.lora),
        "groups": group_tables(layout),
    }


def _context_memory(layout: Layout) -> dict[str, float]:
    cells = sum(layout.cache_rows(layer) * layout.specs[layer].kv_width for layer in layout.kv_layers)
    memory = {"kv_cache": _mib(2 * cells * BF16.itemsize)}  # K and V
    if layout.state_bytes:
        memory["recurrent_state"] = _mib(layout.state_bytes)
    return memory


def _mib(size: int) -> float:
    return round(size / MIB, 1)


def _from_files(model: Model) -> dict[str, Any]:
    files = {"layers": model.layers, "post": [model.post] if model.post else [], "checkpoint": model.weights}
    files["embeddings"] = [model.embeddings] if model.embeddings else []
    return {
        "model": model.name,
        "folder": str(model.folder),
        "layers": len(model.windows),
        "files": {role: [path.name for path in paths] for role, paths in files.items() if paths},
        "tokenizer": {"path": str(model.tokenizer)},
        "system_prompt": model.system_prompt,
        "sampling": model.sampling,
        "adapters": list(model.adapters),
        "memory_mib": {"weights": _mib(sum(x.stat().st_size for x in model.compiled + model.weights))},
    }
