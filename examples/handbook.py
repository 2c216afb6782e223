"""Answers from a handbook of any length: the chat model reads only the passages nearest to each question.

python examples/handbook.py EMBEDDING_MODEL CHAT_MODEL [HANDBOOK] < questions.txt
"""

import hashlib
import sys
from pathlib import Path

import numpy as np

from axllm import LLM, Embedder

HANDBOOK = Path(__file__).with_name("handbook.txt")
CACHE = Path("handbook-cache")  # ship this folder with the device
SYSTEM = """You answer questions at the ferry pier, in one or two sentences.
Each question comes with passages from the handbook. Use only those, and say so if they do not hold the answer."""
TASK = "Given a passenger's question, retrieve handbook passages that answer it"
PASSAGE_TOKENS = 96
OVERLAP = 16  # tokens that two passages of a paragraph share, so that a cut separates no fact from its subject
PASSAGES_PER_QUESTION = 3


def split(embedder: Embedder, handbook: str) -> list[str]:
    """One passage for each paragraph, or several that overlap where it is long."""
    passages = []
    for paragraph in filter(str.strip, handbook.split("\n\n")):
        ids = embedder.tokenize(paragraph.strip())
        for start in range(0, max(len(ids) - OVERLAP, 1), PASSAGE_TOKENS - OVERLAP):
            passage = embedder.detokenize(ids[start : start + PASSAGE_TOKENS])
            passages.append(passage.strip("\ufffd "))  # a cut can fall inside a character
    return passages


def embed_once(embedder: Embedder, passages: list[str]) -> np.ndarray:
    """The file is named after the model and the passages, so an edited handbook never gets old vectors."""
    digest = hashlib.sha256(repr((embedder.name, passages)).encode()).hexdigest()
    path = CACHE / f"vectors-{digest[:16]}.npy"
    if not path.exists():
        print(f"Embedding {len(passages)} passages.", file=sys.stderr)
        CACHE.mkdir(exist_ok=True)
        unfinished = CACHE / "unfinished.npy"
        np.save(unfinished, embedder.encode(passages))
        unfinished.replace(path)
    return np.asarray(np.load(path))


def main(embedding_model: str, chat_model: str, handbook: str | Path = HANDBOOK) -> None:
    prompts = CACHE / "prompts"
    with Embedder(embedding_model) as embedder, LLM(chat_model, cache_dir=prompts) as llm:
        passages = split(embedder, Path(handbook).read_text("utf-8"))
        vectors = embed_once(embedder, passages)
        llm.precompute(SYSTEM, name="handbook")
        for question in filter(None, map(str.strip, sys.stdin)):
            # The vectors have length 1, so a dot product is their cosine similarity.
            scores = vectors @ embedder.encode(question, instruction=TASK)
            nearest = np.argsort(-scores)[:PASSAGES_PER_QUESTION].tolist()
            # The passages go into the user's turn, so that the stored system prompt still begins every chat.
            turn = "\n\n".join([*(passages[index] for index in nearest), f"Question: {question}"])
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": turn}]
            reply = llm.chat(messages, max_tokens=48, enable_thinking=False)
            print(reply.text)
            print(f"(passages {nearest}; {reply.usage.cached_tokens} tokens reused)", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
