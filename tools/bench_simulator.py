"""The simulator against transformers and llama.cpp, side by side, each in a process of its own.

Needs torch, transformers, gguf and numba, and llama.cpp's llama-bench on PATH.

python -m tools.bench_simulator [135M] [360M]
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from axllm import LLM
from axllm.base.tensors import to_float32
from axllm.model.checkpoint import read_tensors
from axllm.model.locate import locate
from axllm.runtime.slot import Segment

PROMPT, REPLY, ROUNDS = 256, 64, 5
THREADS = len(os.sched_getaffinity(0))
PROSE = (Path(__file__).parent / "data/prose.txt").read_text()
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(.)_proj": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
}


def peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def ours(folder, weights):
    with LLM(folder, weights=weights) as llm:
        ids = llm.engine.tokenizer.encode(PROSE)[:PROMPT]
        for count in (4, REPLY):  # the first is the warm-up
            llm.reset()
            stats = llm.generate(ids, max_tokens=count, ignore_eos=True, speculate=False).stats
    return stats.prefill_tokens_per_second, stats.decode_tokens_per_second, peak_mb()


def with_transformers(folder):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(PROSE, return_tensors="pt").input_ids[:, :PROMPT]
    with torch.inference_mode():
        for count in (4, REPLY):
            start = perf_counter()
            output = model(ids, logits_to_keep=1)
            first = perf_counter()
            for _ in range(count):
                output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return PROMPT / (first - start), REPLY / (perf_counter() - first), peak_mb()


def write_gguf(model, path):
    """Q8_0, for timing only: there is no vocabulary, and RoPE's row order is left as it is."""
    import gguf

    config, writer = model.config.values, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for name, tensor in read_tensors(model.weights).items():
        for pattern, replacement in GGUF_NAMES.items():
            name = re.sub(pattern, replacement, name)
        kind = gguf.GGMLQuantizationType.Q8_0 if len(tensor.shape) == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quants.quantize(to_float32(tensor.read()), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_llama_cpp(path):
    def speed(*flags):
        command = ["llama-bench", "-m", path, "-t", THREADS, "-r", 1, "-o", "json", *flags]
        return json.loads(subprocess.run([*map(str, command)], capture_output=True, check=True).stdout)[0]["avg_ts"]

    return speed("-p", PROMPT, "-n", 0), speed("-p", 0, "-n", REPLY, "-d", PROMPT), np.nan


def top_tokens(folder, weights):
    with LLM(folder, weights=weights) as llm:
        engine = llm.engine
        runner, ids, best = engine.runner, engine.tokenizer.encode(PROSE)[:1000], []
        assert len(ids) == 1000
        slot = runner.new_slot()
        for start in range(0, 1000, 125):
            runner.run(runner.costs.chunk(start), [Segment(slot, ids[start : start + 125])], start)
            best += [runner.logits(row).argmax() for row in range(125)]
    return np.array(best)


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    for size in sys.argv[1:] or ("135M", "360M"):
        model = locate(f"HuggingFaceTB/SmolLM2-{size}-Instruct", None, None, lambda: None)
        same = apart(top_tokens, model.folder, "s8") == apart(top_tokens, model.folder, "f32")
        print(f"{size}: s8 picks float32's top token at {same.mean():.1%} of 1,000 positions")
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, path := Path(folder, "model.gguf"))
            runs = {
                "simulator s8": (ours, model.folder, "s8"),
                "llama.cpp Q8_0": (with_llama_cpp, path),
                "simulator f32": (ours, model.folder, "f32"),
                "transformers f32": (with_transformers, model.folder),
            }
            results = np.median([[apart(*run) for run in runs.values()] for _ in range(ROUNDS)], axis=0)
        for name, (prefill, decode, peak) in zip(runs, results, strict=True):
            print(
                f"{size}: {name:18}prefill {prefill:5.0f} tokens/s, decode {decode:5.1f} tokens/s, peak {peak:5.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
