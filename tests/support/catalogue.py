"""The vendor's repositories in tests/data/catalogue.txt, whose first lines give its form."""

import re
from dataclasses import dataclass, field
from pathlib import Path

_WORDS = {
    "@configs": "{config,post_config}.json",
    "@table": "model.embed_tokens.weight.bfloat16.bin",
    "@float32": "model.embed_tokens.weight.float32.bin",
    "@npy": "model.embed_tokens.weight.npy",
    "@json": "{tokenizer,tokenizer_config}.json",
    "@merges": "{merges.txt,vocab.json}",
}


@dataclass
class Repository:
    name: str
    kind: str = ""
    refusal: str = ""
    options: dict = field(default_factory=dict)
    fetched: set = field(default_factory=set)
    left: set = field(default_factory=set)
    encoders: set = field(default_factory=set)

    @property
    def files(self):
        return sorted(self.fetched | self.left | self.encoders)


def _expand(word):
    if braces := re.search(r"\{([^{}]*)\}", word):
        first, dots, last = braces[1].partition("..")
        choices = [f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1)] if dots else first.split(",")
        return {name for choice in choices for name in _expand(word[: braces.start()] + choice + word[braces.end() :])}
    if stack := re.fullmatch(r"(.+)(_p\d+)\*(\d+)", word):
        prefix, chunk, count = stack.groups()
        return {f"{prefix}{chunk}_l{n}_together.axmodel" for n in range(int(count))} | {f"{prefix}_post.axmodel"}
    return {word}


def _names(line):
    words = re.sub(r"@\w+", lambda word: _WORDS[word[0]], line).split()
    folder = words.pop(0) if words[0].endswith("/") else ""
    return {name for word in words for name in _expand(folder + word)}


def _repository(name, lines):
    repository = Repository(name)
    groups = {"+": repository.fetched, "-": repository.left, "?": repository.encoders}
    for line in lines:
        sign, rest = line.split(" ", 1)
        if sign == "=":
            repository.kind, *options = rest.split()
            repository.options = dict(option.split("=") for option in options)
        elif sign == "!":
            repository.kind, repository.refusal = rest.split(": ")
        else:
            groups[sign] |= _names(rest)
    return repository


def read_catalogue():
    text = (Path(__file__).parents[1] / "data" / "catalogue.txt").read_text()
    paragraphs = [paragraph.splitlines() for paragraph in re.sub(r"(?m)^#.*\n", "", text).strip().split("\n\n")]
    return [_repository(name, lines) for names, *lines in paragraphs for name in sorted(_names(names))]
