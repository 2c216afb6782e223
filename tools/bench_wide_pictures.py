"""Does a model read a wide picture better when it is stretched to the encoder's square, or padded to it?

python -m tools.bench_wide_pictures [MODEL]

The pictures are drawn, so the answers are known. Each is asked about twice: stretched to SmolVLM's square, and
centred on a grey one.
"""

import random
import re
import sys
from collections import Counter

from PIL import Image, ImageDraw, ImageFont, ImageOps

from axllm import LLM

SIZES = ((1280, 720), (1536, 512))  # a camera's frame, and a banner
SQUARE = (512, 512)
ROUNDS = 5  # of each question at each size
WORDS = ("harbour", "pencil", "window", "garden", "bridge", "candle", "market", "silver")
NUMBERS = ("zero", "one", "two", "three", "four", "five")
COLOURS = ("red", "blue", "green", "purple")


def word(draw, width, height, rng):
    text = rng.choice(WORDS)
    draw.text((width / 2, height / 2), text, "black", ImageFont.load_default(width // 16), anchor="mm")
    return "What word is written? Answer briefly.", {text}


def small_print(draw, width, height, rng):
    code = str(rng.randrange(10_000, 100_000))
    place = (rng.uniform(0.2, 0.8) * width, rng.uniform(0.2, 0.8) * height)
    draw.text(place, code, "black", ImageFont.load_default(width // 56), anchor="mm")
    return "What number is written? Answer briefly.", {code}


def count(draw, width, height, rng):
    number = rng.randint(2, 5)
    for place in rng.sample(range(6), number):
        draw.circle(((place + 0.5) * width / 6, rng.uniform(0.3, 0.7) * height), width / 20, rng.choice(COLOURS))
    return "How many shapes are there? Answer briefly.", {str(number), NUMBERS[number]}


def shape(draw, width, height, rng):
    half, x, y = height / 4, width / 2, height / 2
    name, stretch = rng.choice((("circle", 1), ("oval", 2), ("square", 1), ("rectangle", 2)))
    is_round = name in ("circle", "oval")
    outline = (x - stretch * half, y - half, x + stretch * half, y + half)
    (draw.ellipse if is_round else draw.rectangle)(outline, rng.choice(COLOURS))
    return f"Is this {'a circle or an oval' if is_round else 'a square or a rectangle'}? Answer briefly.", {name}


def questions():
    rng = random.Random(0)
    for size in SIZES * ROUNDS:
        for kind in (word, small_print, count, shape):
            picture = Image.new("RGB", size, "white")
            yield kind.__name__, picture, *kind(ImageDraw.Draw(picture), *size, rng)


def main(model="HuggingFaceTB/SmolVLM-256M-Instruct"):
    right = {"stretched": Counter(), "padded": Counter()}
    asked = Counter()
    with LLM(model) as llm:
        for kind, picture, question, answers in questions():
            asked[kind] += 1
            stretched = picture.resize(SQUARE, Image.Resampling.LANCZOS)
            padded = ImageOps.pad(picture, (picture.width, picture.width), color="grey")
            for way, shown in (("stretched", stretched), ("padded", padded)):
                reply = llm.chat(
                    [{"role": "user", "content": question, "images": [shown]}], max_tokens=8, temperature=0
                )
                right[way][kind] += bool(answers & set(re.findall(r"\w+", reply.text.lower())))
                print(f"{kind:12}{picture.size!s:13}{way:10}{max(answers):10}{reply.text!r}", flush=True)
    for way, counts in right.items():
        kinds = ", ".join(f"{kind} {counts[kind]} of {total}" for kind, total in asked.items())
        print(f"{way}: {counts.total()} of {asked.total()} right ({kinds})")


if __name__ == "__main__":
    main(*sys.argv[1:])
