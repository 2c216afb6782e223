"""The tensors of the vendor's compiled image encoders, and the emulated compiler's part in making them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from tests.support.emulator.axmodel import write_model
from tests.support.emulator.tables import Group, Tensor

UINT8, FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def qwen_encoder(hidden, width=384, height=384, patch=16, deepstack=0, dtype=FLOAT32):
    """Each patch holds two frames, and four patches make a row."""
    patches = (width // patch) * (height // patch)
    names = ["hidden_states_out", *(f"deepstack_feature_{number}" for number in range(deepstack))]
    pixels = Tensor("hidden_states", (1, patches, 2 * patch * patch, 3), UINT8)
    return Group([pixels], [Tensor(name, (patches // 4, hidden), dtype) for name in names])


def smolvlm_encoder(hidden, side=512, rows=64, dtype=FLOAT32):
    pixels = Tensor("pixel_values", (1, side, side, 3), UINT8)
    return Group([pixels], [Tensor("last_hidden_state", (1, rows, hidden), dtype)])


def internvl_encoder(hidden, side=448, rows=256, dtype=FLOAT32, raw=False):
    """It takes normalised floats, or with `raw`, bytes."""
    pixels = Tensor("image", (1, side, side, 3), UINT8) if raw else Tensor("image", (1, 3, side, side), FLOAT32)
    return Group([pixels], [Tensor("output", (1, rows, hidden), dtype)])


def compile_encoder(checkpoint, folder, hidden, dtype=FLOAT32, **file_options):
    """Adds the checkpoint's encoder to a build, if it has one that the simulator can compute."""
    config = json.loads((checkpoint / "config.json").read_text())
    vision, model_type = config.get("vision_config"), config["model_type"]
    if not vision:
        return
    if model_type in ("idefics3", "smolvlm"):
        side = vision["image_size"]
        rows = (side // vision["patch_size"] // config["scale_factor"]) ** 2
        name, group = f"vision_model_1x3x{side}x{side}_NHwC_U8", smolvlm_encoder(hidden, side, rows, dtype)
    elif model_type in ("qwen2_5_vl", "qwen3_vl", "qwen3_5"):
        side = 448 if model_type == "qwen2_5_vl" else 384
        size = config.get("vision_width", side), config.get("vision_height", side)
        deepstack = len(vision.get("deepstack_visual_indexes", [])) if model_type == "qwen3_vl" else 0
        name, group = f"{model_type}_vision", qwen_encoder(hidden, *size, vision["patch_size"], deepstack, dtype)
    else:
        return
    recipe = {"program": "encoder", "checkpoint": str(checkpoint), "outputs": [x.name for x in group.outputs]}
    write_model(folder / f"{name}.axmodel", [group], recipe | {"dtype": np.dtype(dtype).name}, **file_options)
    for extra in checkpoint.glob("*processor_config.json"):
        shutil.copy(extra, folder)


def write_encoder(path, group, recorded=None, **file_options):
    """An encoder without weights.

    `recorded` is a list of (input, outputs), and any input that is not close to one of those fails the call.
    Without it the outputs are noise that depends on every pixel.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    recipe = {"program": "table encoder", "outputs": [(x.name, x.shape, x.dtype.name) for x in group.outputs]}
    if recorded:
        inputs, outputs = zip(*recorded, strict=True)
        arrays = {"inputs": np.stack(inputs), "outputs": np.array(outputs, np.float32)}
        digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays.values())).hexdigest()
        recipe["table"] = str(path.absolute().with_name(f"{digest[:16]}.npz"))
        np.savez(recipe["table"], **arrays)
    write_model(path, [group], recipe, **file_options)
    return path
