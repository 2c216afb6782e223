"""A doorbell. It prints a line of JSON for each frame, so an automation can act without reading prose.

./run python examples/doorbell.py MODEL frame.jpg [more frames ...]
"""

import json
import sys
from typing import Any

from axllm import LLM

DESCRIPTION = {
    "type": "object",
    "properties": {"description": {"type": "string", "pattern": r"^[A-Za-z ,'-]{1,120}\.$"}},  # one sentence
    "required": ["description"],
    "additionalProperties": False,
}


def describe(llm: LLM, frame: Any) -> dict[str, Any]:
    """`frame` is a path, a JPEG's bytes, a Pillow image or an RGB array. The second question reuses its encoding."""

    def ask(question: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": question, "images": [frame]}]

    # A small model decides far better on a plain question than in the middle of JSON.
    odds = llm.classify(ask("Is there a person in this picture? Answer Yes or No."), ["Yes", "No"])
    reply = llm.chat(ask("Describe this picture in one short sentence."), json_schema=DESCRIPTION, temperature=0)
    return {"person": odds["Yes"] > 0.5, "person_probability": round(odds["Yes"], 2), **json.loads(reply.text)}


def main(model: str, *frames: str) -> None:
    with LLM(model) as llm:
        for frame in frames:
            print(json.dumps({"frame": frame} | describe(llm, frame)))


if __name__ == "__main__":
    main(*sys.argv[1:])
