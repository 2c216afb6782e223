"""Record what float32 transformers and its processors make of the tests' chats with SmolVLM and SmolVLM2.

pip install torch torchvision transformers num2words && python -m tools.record_smolvlm
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import smolvlm

ROOT = Path(__file__).parent.parent
STEPS = 6


def process(processor, family, messages):
    """With the tiles that a compiled build has: one for SmolVLM, and for SmolVLM2 four and the whole picture."""
    pictures = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    return processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=[pictures] if pictures else None,
        size={"longest_edge": smolvlm.SIDES[family]},
        do_image_splitting=family == "SmolVLM2",
        return_tensors="pt",
    )


def greedy_steps(model, inputs, near_tie):
    """The best five tokens at each step. It ends at a near tie, where rounding may choose the other token."""
    output = model.generate(
        **inputs,
        max_new_tokens=STEPS,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    steps = []
    for logits in output.logits:
        best = logits[0].log_softmax(-1).topk(5)
        steps.append({"ids": best.indices.tolist(), "logprobs": [round(x, 4) for x in best.values.tolist()]})
        if best.values[0] - best.values[1] < near_tie:
            break
    return steps


def record(folder, processed, near_tie):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    tile = processed["one picture"]["pixel_values"][:, :1]
    rows = model.model.get_image_features(tile, return_dict=True).pooler_output[0]
    return {
        "first tile": [[round(x, 4) for x in row] for row in rows[:, :2].tolist()],
        "replies": {name: greedy_steps(model, inputs, near_tie) for name, inputs in processed.items()},
    }


@torch.no_grad()
def main():
    recorded = {"made_with": f"transformers {transformers.__version__}"}
    for family in smolvlm.HUB_IDS:
        real = smolvlm.download(family)
        processor = transformers.AutoProcessor.from_pretrained(real)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(real, backend="pil")
        processed = {name: process(processor, family, chat) for name, chat in smolvlm.chats(family).items()}
        recorded[f"{family} ids"] = {name: inputs["input_ids"][0].tolist() for name, inputs in processed.items()}
        with tempfile.TemporaryDirectory() as folder:
            small = smolvlm.write_checkpoint(Path(folder), family)
            recorded[f"small {family}"] = record(small, processed, near_tie=0.08)
        if family == "SmolVLM2":  # five tiles a picture make the real model slow
            processed = {"one picture": processed["one picture"]}
        recorded[family] = record(real, processed, near_tie=0.25)
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items())
    (ROOT / "tests/data/smolvlm.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
