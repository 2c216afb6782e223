"""A kiosk whose long system prompt is computed once, not at every start.

python examples/kiosk.py MODEL < questions.txt
"""

import sys
from pathlib import Path

from axllm import LLM, CacheError

CACHE = Path("kiosk-cache")  # ship this folder with the device
SYSTEM = """You answer questions at the ferry pier, in one or two sentences.
The ferry leaves at 7:30, 12:00 and 17:15, and the crossing takes 50 minutes.
A return ticket costs 9 euros. Children under six, bicycles and dogs travel free."""


def main(model: str) -> None:
    with LLM(model, cache_dir=CACHE) as llm:
        try:
            # At every start: nothing is computed if the cache is there, and an edited prompt replaces the old one.
            llm.precompute(SYSTEM, name="kiosk", enable_thinking=False)
        except CacheError as error:  # the prompt has changed, and the folder is read-only
            print(f"The first answer will be slow. {error}", file=sys.stderr)
        for question in sys.stdin:
            # Each visitor starts afresh, and only the question itself has to be read.
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question.strip()}]
            reply = llm.chat(messages, max_tokens=48, enable_thinking=False)
            print(reply.text)
            print(f"({reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens reused)", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
