"""From a bare vocabulary and its family's rules to a tokenizer."""

import base64
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from axllm.base.errors import ModelError
from axllm.model.families import BYTE_CHARS, ByteLevel, Family, SentencePiece, tokenizer_advice
from axllm.tokenizer.tokenizer import REPLY_TAGS
from axllm.tokenizer.vocabulary import Vocabulary

Merge = tuple[str, str]

_TO_BYTE_CHARS = dict(enumerate(BYTE_CHARS))
_VISIBLE = (*REPLY_TAGS, "<tool_response>", "</tool_response>", "<code>", "</code>")


class Converted(NamedTuple):
    """A vocabulary, and what else its files tell."""

    vocabulary: Vocabulary
    stop_ids: Sequence[int] = ()
    bos_token: str = ""
    family: str = ""  # its name, if the conversion had to find it out


@contextmanager
def reading(path: Path, family: Family | None) -> Iterator[None]:
    """Blame the file for whatever goes wrong in its conversion."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise ModelError(
            f"{path} is truncated or damaged ({error!s:.80}). Download it again. Or: {tokenizer_advice(family)}"
        ) from error


def spell_bytes(piece: bytes) -> str:
    """A token as byte-level BPE spells it."""
    return piece.decode("latin-1").translate(_TO_BYTE_CHARS)


def recover_merges(tokens: list[str], added: Collection[int] = ()) -> list[Merge]:
    """The merges of a list of ranks. BPE with only the earlier tokens splits each token into its two parents."""
    ranks: dict[str, int] = {}
    merges, never = [], len(tokens)
    for number, token in enumerate(tokens):
        if number in added:
            continue
        parts = list(token)
        while len(parts) > 2:
            scores = [ranks.get(left + right, never) for left, right in pairwise(parts)]
            if (best := min(scores)) == never:
                break
            at = scores.index(best)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append((parts[0], parts[1]))
        ranks[token] = number
    return merges


def bpe_tokenizer(tokens: list[str], merges: list[Merge], unknown: str | None = None) -> Tokenizer:
    vocab = {token: number for number, token in enumerate(tokens)}
    if len(vocab) != len(tokens) or not all(a in vocab and b in vocab and a + b in vocab for a, b in merges):
        raise ValueError("its tokens repeat, or its merges name unknown tokens")
    return Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True))


def add_control_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """All are hidden from a reply, except the tags that a model writes for its reader."""
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=token not in _VISIBLE) for token in tokens])


def start_texts_with(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """Have a raw prompt begin with these tokens."""
    if tokens:
        prefix = {"id": "prefix", "ids": [tokenizer.token_to_id(token) for token in tokens], "tokens": list(tokens)}
        tokenizer.post_processor = processors.TemplateProcessing(single="prefix $A", special_tokens=[prefix])


def apply_rules(tokenizer: Tokenizer, rules: ByteLevel | SentencePiece) -> None:
    if isinstance(rules, ByteLevel):
        _byte_level(tokenizer, rules)
    else:
        _sentencepiece(tokenizer, rules)


def _byte_level(tokenizer: Tokenizer, rules: ByteLevel) -> None:
    if rules.nfc:
        tokenizer.normalizer = normalizers.NFC()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.ignore_merges = rules.whole_words
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _sentencepiece(tokenizer: Tokenizer, rules: SentencePiece) -> None:
    normalise: list[normalizers.Normalizer] = [normalizers.Replace(" ", rules.space)]
    decode: list[decoders.Decoder] = [decoders.Replace(rules.space, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.adds_space:
        normalise.insert(0, normalizers.Prepend(rules.space))
        decode.append(decoders.Strip(" ", 1, 0))
    if isinstance(tokenizer.model, models.BPE):  # a unigram model is told when it is made
        tokenizer.model.byte_fallback = True
    tokenizer.normalizer = normalizers.Sequence(normalise)
    tokenizer.decoder = decoders.Sequence(decode)


def convert(path: Path, data: bytes, family: Family | None) -> Converted:
    """A .tiktoken file: on each line a token in base64, and its rank."""
    if not family or not family.tiktoken_added:
        raise ModelError(f"{path} has no rules or control tokens, and we know only Qwen's. {tokenizer_advice(family)}")
    with reading(path, family):
        rows = [line.split() for line in data.splitlines() if line.strip()]
        if len(rows) < 256 or [int(rank) for _, rank in rows] != list(range(len(rows))):
            raise ValueError("it lacks some ranks")
        tokens = [spell_bytes(base64.b64decode(piece, validate=True)) for piece, _ in rows]
        tokenizer = bpe_tokenizer(tokens, recover_merges(tokens))
    apply_rules(tokenizer, family.rules)
    add_control_tokens(tokenizer, family.tiktoken_added)
    return Converted(Vocabulary(tokenizer))
