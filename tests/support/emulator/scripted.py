"""An emulated model that answers from a script, and can record what it is fed.

It knows only what a real model knows. Each layer writes a row's token and position into K, and later reads
them back through the mask. So it answers rightly wherever the rows lie and whoever shares the pass, and it
fails if a row is shown anything but the tokens before it. This file also runs where the tests cannot be imported.
"""

import hashlib
import json
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

SCRIPT, RECORD = "script.json", "passes.jsonl"
SHOWN = 0
SCORE = 30  # the logit of the scripted token; all others are 0

# Columns. A number takes three, because bf16 holds whole numbers only up to 256.
TOKEN = slice(0, 3)  # of a hidden row, of K and of V
ANSWER, BROKEN = slice(3, 6), 6  # of a hidden row
POSITION, DIGEST = slice(3, 6), slice(6, 9)  # of K
FINGERPRINT = slice(16, 32)  # of a hidden row and of V: it differs with whatever the layer before was shown
PLACES = np.array([1 << 16, 1 << 8, 1])


def to_digits(numbers):
    return np.asarray(numbers)[..., None] // PLACES % 256


def from_digits(digits):
    return digits.astype(np.float32).astype(np.int64) @ PLACES


def embeddings(vocab, hidden):
    table = np.zeros((vocab, hidden), np.float32)
    table[:, TOKEN] = to_digits(np.arange(vocab))
    return table


def next_digest(digest, token):
    """A digest of a whole sequence. It tells a row from one with the same token and position but another past."""
    return (digest * 65599 + token + 1) % 16777213


@lru_cache(maxsize=4)
def parse_script(text):
    return json.loads(text)


def answer(script, tokens):
    """The next token of the reply whose cue came last. It begins after that cue, or after a later header."""
    pieces = [script["pieces"][token] for token in tokens]
    text = "".join(pieces)

    def end_of(cue):
        return text.rfind(cue) + len(cue) if cue in text else 0

    cue, reply = max(script["replies"], key=lambda rule: (end_of(rule[0]), len(rule[0])))
    if cue not in text:
        return script["end"]
    start = max(end_of(cue), end_of(script["header"]))
    written = len(tokens) - bisect_left([0, *accumulate(map(len, pieces))], start)
    return reply[written] if written < len(reply) else script["end"]


def layer_program(recipe):
    folder = Path(recipe["folder"])

    def run(feed, group):
        script = parse_script((folder / SCRIPT).read_text())
        hidden, shown = feed["input"][0], feed["mask"][0].view(np.uint16) == SHOWN
        rows, history = len(shown), shown.shape[1] - len(shown)

        # One entry for each of the mask's columns: the cache's rows, and then the pass's own.
        cached = feed["K_cache"][0, :history]
        tokens = np.concatenate((from_digits(cached[:, TOKEN]), from_digits(hidden[:, TOKEN])))
        positions = np.concatenate((from_digits(cached[:, POSITION]), feed["indices"][0].astype(np.int64)))
        digests = np.concatenate((from_digits(cached[:, DIGEST]), np.zeros(rows, np.int64)))

        output, seen = hidden.copy(), {}
        for row in np.flatnonzero(shown.any(axis=1)).tolist():
            own, columns = history + row, np.flatnonzero(shown[row])
            columns = columns[np.argsort(positions[columns], kind="stable")]
            digests[own] = next_digest(digests[columns[-2]] if len(columns) > 1 else 0, tokens[own])
            if not is_one_sequence(tokens[columns], positions[columns], digests[columns]) or columns[-1] != own:
                output[row, BROKEN] = 1
            elif positions[columns[0]] == 0:  # a sliding layer leaves the answer to a layer that sees everything
                output[row, ANSWER] = to_digits(answer(script, tokens[columns].tolist()) + 1)
            output[row, FINGERPRINT] = list(hashlib.md5(tokens[columns].tobytes()).digest())
            seen[row] = columns

        if (folder / RECORD).exists():
            record(folder / RECORD, recipe["layer"], feed, tokens, seen)
        keys, values = np.zeros((2, rows, recipe["kv_width"]), hidden.dtype)
        keys[:, TOKEN] = values[:, TOKEN] = hidden[:, TOKEN]
        keys[:, POSITION], keys[:, DIGEST] = to_digits(positions[history:]), to_digits(digests[history:])
        values[:, FINGERPRINT] = hidden[:, FINGERPRINT]
        return {"K_cache_out": keys[None], "V_cache_out": values[None], "output": output[None]}

    return run


def is_one_sequence(tokens, positions, digests):
    return (np.diff(positions) == 1).all() and (next_digest(digests[:-1], tokens[1:]) == digests[1:]).all()


def record(path, layer, feed, tokens, seen):
    _, rows, width = feed["mask"].shape
    call = {
        "layer": layer,
        "rows": rows,
        "history": width - rows,
        "tokens": tokens[width - rows :].tolist(),
        "indices": feed["indices"].tolist(),
        "mask_values": np.unique(feed["mask"].astype(np.float32)).tolist(),
        "columns": [seen[row].tolist() if row in seen else [] for row in range(rows)],
        "sees": [tokens[columns].tolist() for columns in seen.values()],
    }
    with path.open("a") as file:
        file.write(json.dumps(call) + "\n")


def post_program(recipe):
    def run(feed, group):
        hidden = feed["input"][0, 0]
        token = from_digits(hidden[ANSWER]) - 1
        assert token >= 0 and not hidden[BROKEN], "this row was not shown exactly the tokens before it"
        logits = np.zeros((1, 1, recipe["vocab"]), hidden.dtype)
        logits[0, 0, token] = SCORE
        return {"output": logits}

    return run
