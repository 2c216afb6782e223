"""Record what float32 transformers computes for the tests' small Gemma 4.

pip install torch transformers peft && python -m tools.record_gemma4
"""

import json
import tempfile

import torch

from tests.support import tiny, tiny_gemma4
from tools.record_reference import ROOT, best_tokens, load

# Around the edges of the window (12), the chunk (16), the groups (64, 128) and the prefill limit (144).
LENGTHS = (1, 2, 12, 13, 14, 16, 17, 32, 33, 50, 64, 65, 80, 81, 128, 129, 144, 145, 160)


def main():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, ids = load(tiny_gemma4.write_checkpoint(folder)), tiny.prompt(200)
        # Rows that are no token's are given the pad token's per-layer row, as an image's rows are.
        rows = model.model.embed_tokens(torch.tensor([ids[:20]]))
        rows[0, 15:18] *= -1
        per_layer = model.model.get_per_layer_inputs(torch.tensor([[*ids[:15], 0, 0, 0, *ids[18:20]]]))
        logits = model(inputs_embeds=rows, per_layer_inputs=per_layer).logits[0, -1, : tiny.TOKENS]
        best = logits.log_softmax(-1).topk(20)
        recorded = {
            "tokens": best_tokens(model, ids, LENGTHS, tiny.TOKENS),
            "foreign rows": {"ids": best.indices.tolist(), "logprobs": [round(x, 4) for x in best.values.tolist()]},
        }
    (ROOT / "tests/data/gemma4.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
