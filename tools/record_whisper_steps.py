"""Record each greedy step of transformers' whisper-tiny on a test recording, with no decoding rules. Needs torch.

python -m tools.record_whisper_steps
"""

import json

import torch
import transformers

from tests.support import DATA, recordings

MODEL, RECORDING = "openai/whisper-tiny", "light"
OPENING = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    features = processor(recordings.samples(RECORDING), sampling_rate=recordings.RATE, return_tensors="pt")
    heard = model.model.encoder(features.input_features)
    opening = processor.tokenizer.convert_tokens_to_ids(OPENING)
    tokens, steps = list(opening), []
    while tokens[-1] != model.config.eos_token_id:
        logits = model(encoder_outputs=heard, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        logprobs, ids = logits.log_softmax(0).topk(3)
        steps.append({"ids": ids.tolist(), "logprobs": [round(value, 4) for value in logprobs.tolist()]})
        tokens.append(int(ids[0]))
    text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
    answer = {"recording": RECORDING, "opening": opening, "text": text, "steps": steps}
    (DATA / "whisper_steps.json").write_text(json.dumps(answer) + "\n")
