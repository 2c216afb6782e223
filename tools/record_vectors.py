"""Record float32 transformers' normalised last hidden states, for the tests of `Embedder`.

pip install torch transformers && python -m tools.record_vectors
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.embedding_models import INSTRUCTION, TEXTS, write_embedding_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def vectors(name, texts):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0, -1] for text in texts]
    return [[round(value, 4) for value in (row / row.norm()).tolist()] for row in rows]


def main():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        small = write_embedding_checkpoint(folder)
        query, empty = vectors(small, [f"Instruct: {INSTRUCTION}\nQuery:{TEXTS[1]}", ""])
        recorded = {"qwen3": vectors(small, TEXTS), "query": query, "empty": empty, "smol": vectors(SMOL, TEXTS)}
    path = Path(__file__).parent.parent / "tests/data/vectors.json"
    path.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
