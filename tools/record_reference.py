"""Record what float32 transformers computes, so that the tests need no torch.

pip install torch transformers peft && python -m tools.record_reference
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.support import tiny

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def best_tokens(model, ids, lengths, vocab=None, **inputs):
    """The top 20 tokens and their log-probabilities after each prefix."""
    logits = model(torch.tensor([ids[: max(lengths)]]), **inputs).logits[0, :, :vocab]
    best = {length: logits[length - 1].log_softmax(-1).topk(20) for length in lengths}
    return {
        n: {"ids": x.indices.tolist(), "logprobs": [round(v, 4) for v in x.values.tolist()]} for n, x in best.items()
    }


def beams(model, ids, width, penalty, end):
    output = model.generate(
        torch.tensor([ids]),
        num_beams=width,
        num_return_sequences=2,
        max_new_tokens=10,
        length_penalty=penalty,
        do_sample=False,
        eos_token_id=end,
        pad_token_id=end,
        output_scores=True,
        return_dict_in_generate=True,
    )
    rows = [row[len(ids) :] for row in output.sequences.tolist()]
    rows = [row[: row.index(end) + 1] if end in row else row for row in rows]
    return {
        "prompt": ids,
        "width": width,
        "length_penalty": penalty,
        "tokens": rows,
        "scores": output.sequences_scores.tolist(),
    }


def greedy_chat(model, tokenizer):
    """Each turn's question, and its reply's tokens with their log-probabilities."""
    messages, turns = [], []
    for question in ("What is the capital of France?", "What is the capital of Italy?", "And of Germany?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        output = model.generate(
            torch.tensor([prompt]), max_new_tokens=7, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        ids = output.sequences[0, len(prompt) :].tolist()
        logprobs = [round(logits[0].log_softmax(-1).max().item(), 4) for logits in output.logits]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
        turns.append({"question": question, "ids": ids, "logprobs": logprobs})
    return turns


def hybrid(folder, vocab):
    model, ids = load(tiny.write_hybrid(folder)), tiny.prompt(200)
    positions = torch.tensor(tiny.image_positions())[:, None]
    return {
        "text": best_tokens(model, ids, (1, 2, 3, 15, 16, 17, 32, 33, 50, 80, 81, 144, 145, 160), vocab),
        "image": best_tokens(model, ids, (9, 14, 16), vocab, position_ids=positions),
    }


@torch.no_grad()
def main():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOL), load(SMOL)
    prose = tokenizer((ROOT / "tools/data/prose.txt").read_text()).input_ids
    ids = (prose * 3)[:2200]
    record = {"made_with": f"transformers {transformers.__version__}, peft {peft.__version__}"}
    record["smol"] = {"prose": prose, "top": best_tokens(model, ids, (1, 2, 127, 128, 129, 300, 641, 2176, 2180))}
    questions = ("What is the capital of France?", "Name a fruit.", "Why is the sky blue?")
    chats = [[{"role": "user", "content": text}] for text in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    record["beams"] = [beams(model, *case, 2) for case in zip(prompts, (4, 3, 2), (1.0, 0.0, 2.0), strict=True)]
    record["chat"] = greedy_chat(model, tokenizer)
    vocab = tiny.tokenizer().get_vocab_size()
    with tempfile.TemporaryDirectory() as folder:
        record["qwen3_5"] = hybrid(Path(folder, "qwen3_5"), vocab)
        for family in tiny.FAMILIES:
            model = load(tiny.write_checkpoint(Path(folder, family), family))
            record[family] = best_tokens(model, tiny.prompt(200), (1, 13, 16, 17, 50, 120, 200), vocab)
        adapted = peft.PeftModel.from_pretrained(load(Path(folder, "qwen2")), tiny.write_adapter(Path(folder, "a"), 1))
        record["adapter"] = best_tokens(adapted, tiny.prompt(200), (1, 50), vocab)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    (ROOT / "tests/data/reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
