"""What the turns of a long chat with `trim` wait for, in passes and tokens counted on the emulated driver.

python -m tools.bench_long_chat
"""

import random
import tempfile
from pathlib import Path

from axllm import LLM
from tests.support.emulator.models import hollow_model
from tests.support.sharing import wait_until_idle
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import modelled_card

SYSTEM = "You are the voice of a ferry terminal. Answer in one or two sentences."
HISTORIES = "0,128,256,384,512,640,768,896"
WORDS = ["when", "does", "the", "next", "ferry", "leave", "and", "where", "can", "we", "buy", "a", "ticket"]


def sentence(llm, chance, tokens):
    return llm.detokenize(llm.tokenize(" ".join(chance.choices(WORDS, k=tokens)))[:tokens])


def converse(llm, pauses):
    """The passes before the first token of each of 60 turns."""
    talk, chance, waits = llm.conversation(SYSTEM, trim=True), random.Random(0), []
    word = llm.tokenize("a")[0]
    for _ in range(60):
        question = sentence(llm, chance, chance.randint(8, 24))
        stats = talk.send(question, max_tokens=30, logit_bias={word: 100}, temperature=0, speculate=False).stats
        waits.append(stats.prefill_passes + stats.decode_passes - 29)  # each later token takes one
        if pauses:
            wait_until_idle(talk)
    return waits


def send_whole(llm, tokens):
    """Prompt tokens computed over those that are new, in 100 turns whose messages have about so many tokens."""
    chat, chance, computed = [{"role": "system", "content": SYSTEM}], random.Random(0), 0
    for _ in range(100):
        chat.append({"role": "user", "content": sentence(llm, chance, chance.randint(tokens // 2, tokens * 3 // 2))})
        usage = llm.chat(chat, trim=True, max_tokens=256, logit_bias={llm.engine.stop_ids[0]: 100}).usage
        computed += usage.prompt_tokens - usage.cached_tokens
        chat.append({"role": "assistant", "content": sentence(llm, chance, tokens)})
    return computed / len(llm.render(chat[:-1]))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modelled_card(folder / "card")
        words = qwen_sized_tokenizer(folder / "words")
        with LLM(hollow_model(folder / "long", words, groups=f"128:2559:{HISTORIES},1024", times="newer")) as llm:
            for pauses in (True, False):
                llm.reset()
                waits = converse(llm, pauses)
                print(f"{'With' if pauses else 'Without'} pauses: at most {max(waits)} passes before a first token")
        with LLM(hollow_model(folder / "short", words, groups=f"128:1023:{HISTORIES}", layers=1, hidden=64)) as llm:
            for tokens in (8, 16, 24, 40):
                llm.reset()
                print(f"Sent whole, messages of {tokens} tokens: {send_whole(llm, tokens):.2f} times the new tokens")


if __name__ == "__main__":
    main()
