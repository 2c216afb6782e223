"""Record what the real chat templates make of the tests' chats, in tests/data/chats.json.

AXLLM_SAMPLES=FOLDER python -m tools.record_chats
"""

import json
import os
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from tests.support import ROOT, chats
from tests.support.vocabularies import small_tokenizer


def main() -> None:
    record = {}
    for family, (file, bos_token) in chats.TEMPLATES.items():
        template = Path(os.environ["AXLLM_SAMPLES"], file).read_text(encoding="utf-8")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(family), bos_token=bos_token or None)
        record[family] = {name: chats.through_transformers(tokenizer, template, x) for name, x in chats.CHATS.items()}
    text = json.dumps(record, ensure_ascii=False, indent=1)
    (ROOT / "tests/data/chats.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
