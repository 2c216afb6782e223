"""Convert the vendor's `*_tokenizer.txt` to the model's true tokenizer.

430 <kind>
<number of added tokens> <of stop tokens> <of tokens that start a text>
their ids, in that order
<number of tokens> [<number of merges> [<family>]]
one token a line, then one merge a line
"""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from axllm.base.errors import ModelError
from axllm.model.families import Family, SentencePiece, find_family, recognise_family, tokenizer_advice
from axllm.tokenizer import conversion
from axllm.tokenizer.conversion import Converted, Merge, apply_rules
from axllm.tokenizer.sentencepiece import Piece, PieceType, from_pieces
from axllm.tokenizer.vocabulary import Vocabulary

_SCORED_PIECES, _RANKED_BYTES, _WITH_MERGES = "0", "1", "3"  # the kinds


@dataclass
class _File:
    kind: str
    added_ids: set[int]
    stop_ids: list[int]
    prefix_ids: list[int]
    family: str  # few files name it
    token_lines: list[str]
    merge_lines: list[str]


def convert(path: Path, data: bytes, declared: str) -> Converted:
    """`declared` is the config's `tokenizer_type`, if there is one."""
    with conversion.reading(path, find_family(declared)):
        file = _parse(path, _lines(data), find_family(declared))
        tokens = _tokens(file)
        family = _family(path, declared or file.family, tokens)
        tokenizer = _tokenizer(file, tokens, family)
        if family.omitted_tokens and tokens[-1] == family.tiktoken_added[-1]:  # else their ids would be others
            conversion.add_control_tokens(tokenizer, family.omitted_tokens)
        prefix = [tokens[number] for number in file.prefix_ids]
        if family.bos_token and not prefix:
            prefix = [family.bos_token]
        conversion.start_texts_with(tokenizer, prefix)
        return Converted(Vocabulary(tokenizer), file.stop_ids, "".join(prefix), family.name)


def _lines(data: bytes) -> list[str]:
    text = data.decode(json.detect_encoding(data))
    newline = "\r\n" if text[: text.find("\n")].endswith("\r") else "\n"
    return text.removesuffix(newline).split(newline)  # not splitlines(): tokens hold other breaks


def _parse(path: Path, lines: list[str], family: Family | None) -> _File:
    magic, kind = lines[0].split()
    if magic != "430" or kind not in (_SCORED_PIECES, _RANKED_BYTES, _WITH_MERGES):
        raise ModelError(
            f"{path} is a tokenizer file of kind {kind!r:.12}; we read kinds 0, 1 and 3. {tokenizer_advice(family)}"
        )
    added, stops, prefixes = map(int, lines[1].split())
    ids = [int(word) for word in lines[2].split()]
    sizes, body = lines[3].split(), lines[4:]
    tokens = int(sizes[0])
    merges = int(sizes[1]) if kind == _WITH_MERGES else 0
    if kind == _SCORED_PIECES and len(body) == tokens - 1:
        tokens -= 1  # for Gemma 3, the vendor's exporter counts one token more than it writes
    if len(body) < tokens + merges:
        raise ValueError("it ends early")
    if len(ids) != added + stops + prefixes or not all(0 <= number < tokens for number in ids):
        raise ValueError("its special ids do not fit its header")
    token_lines = body[:tokens]
    while kind == _SCORED_PIECES and token_lines[-1] in token_lines[:-1]:
        token_lines.pop()  # an added token is written as often as its id is listed
    return _File(
        kind,
        added_ids=set(ids[:added]),
        stop_ids=ids[added : added + stops],
        prefix_ids=ids[added + stops :],
        family="".join(sizes[2:3]),
        token_lines=token_lines,
        merge_lines=body[tokens : tokens + merges],
    )


def _tokens(file: _File) -> list[str]:
    """Each token as tokenizer.json would spell it."""
    if file.kind == _WITH_MERGES:
        return [_unescape(line) for line in file.token_lines]
    pieces = [base64.b64decode(line.partition(" ")[0], validate=True) for line in file.token_lines]
    if file.kind == _SCORED_PIECES:
        return [piece.decode().replace(" ", SentencePiece.space) for piece in pieces]
    return [
        piece.decode() if number in file.added_ids else conversion.spell_bytes(piece)
        for number, piece in enumerate(pieces)
    ]


def _unescape(line: str) -> str:
    return base64.b64decode(line[4:], validate=True).decode() if line.startswith("b64:") else line


def _family(path: Path, declared: str, tokens: list[str]) -> Family:
    vocab = {token: number for number, token in enumerate(tokens)}
    recognised = recognise_family(vocab.get)
    family = find_family(declared) if declared else recognised
    if family and recognised and recognised.rules != family.rules:
        family = recognised  # to the vendor's runtime Qwen3 and Qwen3_5 are one type, so a config may name either
    if not family:
        raise ModelError(
            f"{path} has no rules or template, and we know none for '{declared or 'it'}'. {tokenizer_advice(None)}"
        )
    if family.stop_tokens[0] not in vocab or family.rules.space not in vocab:
        raise ModelError(f"{path} is not a {family.name} tokenizer that we can read. {tokenizer_advice(family)}")
    return family


def _tokenizer(file: _File, tokens: list[str], family: Family) -> Tokenizer:
    if file.kind == _SCORED_PIECES:
        if not isinstance(family.rules, SentencePiece):
            raise ValueError(f"{family.name} does not use SentencePiece")
        return from_pieces(_pieces(file, tokens), family.rules, family)
    merges = _merges(file) if file.kind == _WITH_MERGES else conversion.recover_merges(tokens, file.added_ids)
    tokenizer = conversion.bpe_tokenizer(tokens, merges)
    apply_rules(tokenizer, family.rules)
    added = [tokens[number] for number in sorted(file.added_ids)]
    if family.control_tokens:  # the other added tokens are text, such as Gemma's line breaks
        controls = {*family.control_tokens, *family.stop_tokens, family.bos_token}
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added if token not in controls])
        added = [token for token in added if token in controls]
    conversion.add_control_tokens(tokenizer, added)
    return tokenizer


def _merges(file: _File) -> list[Merge]:
    pairs = (line.split(" ") for line in file.merge_lines if line != "#version: 0.2")
    return [(_unescape(left), _unescape(right)) for left, right in pairs]


def _pieces(file: _File, tokens: list[str]) -> list[Piece]:
    pieces = []
    for number, (token, line) in enumerate(zip(tokens, file.token_lines, strict=True)):
        _, score, code = line.split()
        kind = PieceType(int(code))
        if kind == PieceType.NORMAL and number in file.added_ids:  # the exporter never writes this type
            kind = PieceType.USER_DEFINED
        pieces.append(Piece(token, float(score), kind))
    return pieces
