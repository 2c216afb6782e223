"""Record what float32 transformers gives for pictures with the tests' small Gemma 4 and Qwen3-VL-Embedding.

pip install torch torchvision transformers pillow && python -m tools.record_picture_models
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support import ROOT, tiny, tiny_gemma4
from tests.support import picture_models as small
from tools.record_qwen_vision import make_processor, process


def rounded(values):
    return values.double().round(decimals=4).tolist()


def load_gemma(folder):
    """The tests' text model, with a random encoder. Only the encoder's outputs are kept."""
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny_gemma4.write_checkpoint(folder), dtype=torch.float32)
    made = small.write_gemma_tokenizer(folder)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    ids = {f"{name}_id": made.token_to_id(token) for name, token in small.GEMMA_TOKENS.items()}
    torch.manual_seed(0)
    config = transformers.Gemma4Config(text_config=text.config, vision_config=vision, **ids)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    model.model.language_model, model.lm_head = text.model, text.lm_head
    projection = model.model.embed_vision.embedding_projection.weight
    projection.normal_(0, 0.3)  # rows about as large as the text's
    return model


def gemma_processor(folder):
    audio = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=small.GEMMA_TOKENS | audio, pad_token="<|endoftext|>"
    )
    images = transformers.Gemma4ImageProcessor(do_resize=False, max_soft_tokens=70)
    videos = transformers.Gemma4VideoProcessor(do_resize=False, max_soft_tokens=70)
    return transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)


def record_gemma(folder):
    model, processor = load_gemma(folder), gemma_processor(folder)
    features, chats = [], {}
    for frame in small.GEMMA_FRAMES:
        inputs, patches = processor.image_processor([frame], return_tensors="pt"), small.gemma_patches(frame)
        np.testing.assert_allclose(inputs["pixel_values"][:, : patches.shape[1]], patches, atol=1e-6)
        output = model.model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"], return_dict=True)
        features.append(rounded(output.pooler_output[0]))
    for name, messages in small.gemma_chats().items():
        inputs = process(processor, messages, small.GEMMA_SIZE)
        inputs.pop("video_metadata", None)
        best = model(**inputs).logits[0, -1, : tiny.TOKENS].log_softmax(-1).topk(20)
        prompt = inputs["input_ids"][0].tolist()
        chats[name] = {"prompt": prompt, "ids": best.indices.tolist(), "logprobs": rounded(best.values)}
    return {"features": features, "chats": chats}


def record_vectors(folder):
    """By Qwen's recipe: a chat whose system turn is the instruction, and the last token's row."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        small.write_picture_embedder(folder), dtype=torch.float32
    )
    processor = make_processor(folder, "qwen3_vl")

    def embed(given, system):
        content = [{"type": "image", "image": image} for image in given.get("image", [])]
        content.append({"type": "text", "text": given.get("text", "")})
        messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        inputs = process(processor, messages, small.PHOTOS[0].shape[1::-1])
        row = model.model(**inputs).last_hidden_state[0, -1]
        return {"prompt": inputs["input_ids"][0].tolist(), "vector": rounded(row / row.norm())}

    systems = {"documents": "Represent the user's input.", "queries": f"{small.INSTRUCTION}."}
    return {name: [embed(given, system) for given in small.INPUTS] for name, system in systems.items()}


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        recorded = {"gemma4": record_gemma(Path(folder, "gemma")), "search": record_vectors(Path(folder, "qwen"))}
    recorded["made_with"] = f"transformers {transformers.__version__}"
    (ROOT / "tests/data/picture_models.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
