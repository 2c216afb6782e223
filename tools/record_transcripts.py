"""Record what transformers' whisper-tiny hears, greedily, in the tests' recordings. Needs torch.

python -m tools.record_transcripts
"""

import json
from functools import partial

import transformers

from tests.support import ROOT, recordings

MODEL = "openai/whisper-tiny"
CASES = [
    ("light", {}),
    ("question", {"prompt": "Paris, FRANCE"}),
    ("light", {"language": "de", "translate": True}),
    ("story", {}),
]
SECONDS = 8.2  # of the story: up to the pause after its second sentence


def record(model, processor, name, options):
    samples = recordings.samples(name)[: int(SECONDS * recordings.RATE)]
    inputs = processor(samples, sampling_rate=recordings.RATE, return_tensors="pt", return_attention_mask=True)
    task = "translate" if options.get("translate") else "transcribe"
    prompt = processor.get_prompt_ids(options["prompt"], return_tensors="pt") if "prompt" in options else None
    result = model.generate(
        **inputs,
        language=options.get("language", "en" if prompt is not None else None),
        task=task,
        prompt_ids=prompt,
        return_timestamps=True,
        return_segments=True,
    )
    decode = partial(processor.tokenizer.decode, skip_special_tokens=True)
    segments = [
        [round(float(part["start"]), 2), round(float(part["end"]), 2), decode(part["tokens"]).strip()]
        for part in result["segments"][0]
    ]
    return {"recording": name, "seconds": SECONDS, "options": options, "segments": segments}


if __name__ == "__main__":
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    lines = [json.dumps(record(model, processor, *case)) for case in CASES]
    (ROOT / "tests/data/transcripts.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
