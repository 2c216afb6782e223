"""Convert a SentencePiece vocabulary: a `tokenizer.model`, or the pieces of a vendor's file."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from axllm.model.axmodel import Message
from axllm.model.config import Config
from axllm.model.families import Family, SentencePiece, recognise_family
from axllm.tokenizer import conversion
from axllm.tokenizer.conversion import Converted, Merge, apply_rules
from axllm.tokenizer.vocabulary import Vocabulary

# Field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BOS_ID, _EOS_ID = 3, 41, 42
_CHARACTER_MAP, _ADDS_SPACE, _COLLAPSES_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2

_MOST_PIECES = 1 << 21
_LONGEST_FIELD = 16 << 20


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole, before any merge
    UNUSED = 5
    BYTE = 6


@dataclass
class Piece:
    text: str
    score: float
    type: PieceType


def convert(path: Path, config: Config, added_tokens: Config, family: Family | None) -> Converted:
    """`config` and `added_tokens` are the tokenizer_config.json and added_tokens.json beside it, if any."""
    with conversion.reading(path, family):
        model = Message(path.read_bytes())
        parts = [(number, part) for number, part in model.fields(_MOST_PIECES) if isinstance(part, Message)]
        pieces = [_piece(part) for number, part in parts if number == _PIECES]
        settings = {number: _fields(part) for number, part in parts if number in (_TRAINER, _NORMALIZER)}
        if len(settings) < 2:
            raise ValueError("it ends early, or is not a SentencePiece model")
        trainer, normalizer = settings[_TRAINER], settings[_NORMALIZER]
        _add_declared_tokens(pieces, config, added_tokens)
        family = family or recognise_family({piece.text: number for number, piece in enumerate(pieces)}.get)
        rules = SentencePiece(adds_space=config.value("add_prefix_space", bool(normalizer.get(_ADDS_SPACE, True))))
        tokenizer = from_pieces(pieces, rules, family, trainer.get(_MODEL_TYPE, _UNIGRAM))
        _normalise(tokenizer, normalizer, only_first_space=rules.adds_space and not config.value("legacy", True))

        bos_id, eos_id = trainer.get(_BOS_ID, 1), trainer.get(_EOS_ID, 2)  # -1, for none, reads as a huge number
        bos_token = pieces[bos_id].text if bos_id < len(pieces) else ""
        if bos_token and config.value("add_bos_token", True):
            conversion.start_texts_with(tokenizer, [bos_token])
        stop_ids = [eos_id] if eos_id < len(pieces) else []
        return Converted(Vocabulary(tokenizer), stop_ids, bos_token, family.name if family else "")


def from_pieces(pieces: list[Piece], rules: SentencePiece, family: Family | None, model_type: int = _BPE) -> Tokenizer:
    texts = [piece.text for piece in pieces]
    unknown = [piece.type for piece in pieces].index(PieceType.UNKNOWN)
    if model_type == _BPE:
        tokenizer = conversion.bpe_tokenizer(texts, _merges(pieces), texts[unknown])
    elif model_type == _UNIGRAM:
        tokenizer = Tokenizer(models.Unigram([(x.text, x.score) for x in pieces], unknown, byte_fallback=True))
    else:
        raise ValueError("it is neither a BPE nor a unigram model")
    apply_rules(tokenizer, rules)

    named = {*family.control_tokens, *family.stop_tokens} if family else set()
    controls = [x.text for x in pieces if x.type in (PieceType.UNKNOWN, PieceType.CONTROL) or x.text in named]
    conversion.add_control_tokens(tokenizer, controls)
    whole = [x.text for x in pieces if x.type == PieceType.USER_DEFINED and x.text not in named]
    # A normalised token matches runs of spaces, but would itself be given the space that goes in front of a text.
    tokenizer.add_tokens([AddedToken(text, normalized=not rules.adds_space, special=False) for text in whole])
    return tokenizer


def _merges(pieces: list[Piece]) -> list[Merge]:
    """SentencePiece joins any two neighbours that make a piece, the one with the best score first."""
    normal = [piece for piece in pieces if piece.type == PieceType.NORMAL]
    texts = {piece.text for piece in normal}
    merges = []
    for piece in sorted(normal, key=lambda piece: (-piece.score, -len(piece.text))):
        for cut in range(len(piece.text) - 1, 0, -1):
            left, right = piece.text[:cut], piece.text[cut:]
            if left in texts and right in texts:
                merges.append((left, right))
    return merges


def _add_declared_tokens(pieces: list[Piece], config: Config, added_tokens: Config) -> None:
    """A chat model adds tokens to its base model's, or renames some."""
    declared: dict[int, dict[str, Any]]
    declared = {number: {"content": text, "special": True} for text, number in added_tokens.values.items()}
    declared |= {int(number): token for number, token in config.section("added_tokens_decoder").values.items()}
    for number, token in sorted(declared.items()):
        if not 0 <= number <= len(pieces):
            raise ValueError(f"the added token {number} does not follow its vocabulary")
        if number < len(pieces) and pieces[number].type == PieceType.UNKNOWN:
            continue
        kind = PieceType.CONTROL if token.get("special") else PieceType.USER_DEFINED
        pieces[number : number + 1] = [Piece(token["content"], 0.0, kind)]


def _normalise(tokenizer: Tokenizer, settings: dict[int, Any], only_first_space: bool) -> None:
    """Put the model's own clean-up of text before the usual rules."""
    steps: list[normalizers.Normalizer] = []
    if settings.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(settings[_CHARACTER_MAP]))
    if settings.get(_COLLAPSES_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if only_first_space:  # and none after each control token
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)


def _piece(message: Message) -> Piece:
    fields = _fields(message)
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    return Piece(fields[_TEXT].decode(), score, PieceType(fields.get(_TYPE, PieceType.NORMAL)))


def _fields(message: Message) -> dict[int, Any]:
    """Integers and bytes by field number. Absent fields stay absent, since many defaults are not 0."""
    return {number: x if isinstance(x, int) else x.read(_LONGEST_FIELD) for number, x in message.fields()}
