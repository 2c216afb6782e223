"""Record what float32 transformers computes for the tests' small Qwen3-ASR, from the sound to log-probabilities.

pip install torch transformers && python -m tools.record_qwen3_asr
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, Qwen3ASRFeatureExtractor, Qwen3ASRForConditionalGeneration, Qwen3ASRProcessor
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from tests.support import tiny_qwen3_asr as asr

DATA = Path(__file__).parent.parent / "tests/data/qwen3_asr.json"
AUDIO_TOKENS = {
    "audio_bos_token": "<|audio_start|>",
    "audio_token": "<|audio_pad|>",
    "audio_eos_token": "<|audio_end|>",
}
PROMPT = (  # what the published chat template writes
    "<|im_start|>system\n{}<|im_end|>\n"
    "<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n<|im_start|>assistant\n"
)


def record(model, processor, seconds, language, expected):
    text = PROMPT.format(expected) + (f"language {LANGUAGE_CODE_TO_NAME[language]}<asr_text>" if language else "")
    inputs = processor(text=[text], audio=[asr.sound(seconds)], sampling_rate=16000, return_tensors="pt")
    best = model(**inputs).logits[0, -1, : asr.TOKENS].log_softmax(-1).topk(20)
    rows = model.model.get_audio_features(inputs["input_features"], inputs["input_features_mask"]).pooler_output
    return {
        "prompt": inputs["input_ids"][0].tolist(),
        "first_column": [round(x, 3) for x in rows[:, 0].tolist()],
        "ids": best.indices.tolist(),
        "logprobs": [round(x, 4) for x in best.values.tolist()],
    }


def main():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        asr.write_checkpoint(folder)
        model, report = Qwen3ASRForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>", extra_special_tokens=AUDIO_TOKENS)
        processor = Qwen3ASRProcessor(Qwen3ASRFeatureExtractor(), tokenizer)
        cases = {name: record(model, processor, *case) for name, case in asr.CASES.items()}
    recorded = {"languages": LANGUAGE_CODE_TO_NAME, "cases": cases}
    DATA.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
