"""Small random language halves of MiniCPM-V 4.6, PaddleOCR-VL and FastVLM, and the chats to show them.

Their encoders exist only in tools/record_vlms.py, which records what goes into them and what comes out.
"""

from typing import NamedTuple

from tests.support import tiny
from tests.support.scenes import scene

PATCH = 4
REPLY = "77777"  # every reply is forced to this, so that a near tie cannot lead it away from the recorded one
_PARTS = "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
_MINICPM = tiny.NO_THINK_TEMPLATE.replace(
    "{{ m.content }}",
    _PARTS + "{% for part in parts %}{{ part.text if part.type == 'text' else '<|' + part.type + '_pad|>' }}"
    "{{ '' if loop.last else '\n' }}{% endfor %}",
)
_PADDLE = (
    "<|begin_of_sentence|>{% for m in messages %}" + _PARTS + "{% set text = parts | map(attribute='text') | join %}"
    "{% if m.role == 'user' %}User: {% for part in parts if part.type == 'image' %}"
    "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{% endfor %}{{ text }}\n"
    "{% elif m.role == 'assistant' %}Assistant:\n{{ text }}</s>{% else %}{{ text }}\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_FASTVLM = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    _PARTS + "{% for part in parts %}{{ part.text if part.type == 'text' else '<image>\n' }}{% endfor %}",
)


class Vlm(NamedTuple):
    prefix: str  # of the layers' files
    encoder: str
    size: tuple[int, int]  # not square where the family allows it, so that swapped axes show
    tokens: str
    template: str


VLMS = {  # by the vendor's vlm_type, which is also its tokenizer_type
    "MiniCPMV46VL": Vlm(
        "qwen3_5_text",
        "minicpmv4_6_vision_448.axmodel",
        (48, 32),
        "<|image_pad|> <|video_pad|> <image> </image> <slice> </slice> <image_id> </image_id>",
        _MINICPM,
    ),
    "PaddleOCRVL": Vlm(
        "paddleocr_vl",
        "vit_576x768.axmodel",
        (32, 24),
        "<|IMAGE_PLACEHOLDER|> <|IMAGE_START|> <|IMAGE_END|> <|begin_of_sentence|> </s>",
        _PADDLE,
    ),
    "FastVLM": Vlm("llava_qwen2", "image_encoder_512x512.axmodel", (128, 128), "<image>", _FASTVLM),
}
PICTURES = [scene(0), scene(1, 50, 70)]  # neither has an encoder's size


def tokenizer(name):
    made = tiny.tokenizer()
    made.add_special_tokens(VLMS[name].tokens.split())
    return made


def write_language_half(folder, name):
    if name == "MiniCPMV46VL":
        return tiny.write_hybrid(folder)
    if name == "FastVLM":
        return tiny.write_checkpoint(folder, "qwen2")
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}  # and a low base, so that every row counts
    return tiny.write_checkpoint(folder, "llama", model_type="paddleocr_vl_text", rope_theta=20.0, rope_scaling=rope)


def chats(name):
    """Messages, by name."""
    first, second = ({"type": "image", "image": picture} for picture in PICTURES)

    def user(*parts):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        return {"role": "user", "content": content}

    opening = [user(first, "red?")]
    answered = [*opening, {"role": "assistant", "content": REPLY}]
    made = {
        "text": [{"role": "system", "content": "Be good."}, {"role": "user", "content": "good morning"}],
        "one picture": opening,
        "another picture": [user(second, "red?")],
        "two pictures": [user("Is", first, "as blue as", second, "?")],
        "a picture in a later turn": [*answered, user(second, "and?")],
    }
    if name == "MiniCPMV46VL":  # the others have no videos in transformers
        made["a video"] = [user(second, {"type": "video", "video": PICTURES}, "green?")]
    return made
