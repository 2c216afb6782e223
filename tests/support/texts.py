"""Text to tokenize, and a tokenizer loaded from one file."""

import json
import random
from pathlib import Path

from axllm.chat.loading import load_text
from axllm.model.config import Config
from axllm.model.description import Model
from tests.support import ROOT

# What transformers made of each chat in chats.py.
RECORDED = json.loads((ROOT / "tests/data/chats.json").read_text(encoding="utf-8"))


def load_file(path, family):
    return load_text(Model("", path.parent, path, family, Config(), [], {}, set()), None, False)


def corpus():
    """A few thousand lines of English, code, Chinese and emoji."""
    choose = random.Random(0)
    files = [ROOT / "tools/data/prose.txt", ROOT / "README.zh.md", Path(json.__file__), Path(random.__file__)]
    lines = [line for file in files for line in file.read_text(encoding="utf-8").splitlines(keepends=True)]
    ranges = [(0x4E00, 0x5E00), (0x1F600, 0x1F650), (0x20, 0x7F), (0xC0, 0x370), (9, 14), (0x3040, 0x30FF)]
    noise = ["".join(chr(choose.randrange(*choose.choice(ranges))) for _ in range(20)) for _ in range(1500)]
    return [*lines, *noise, "👩‍🚀 I'LL e\u0301 #version: 0.2 ## 12345"]
