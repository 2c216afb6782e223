"""A tokenizer that keeps users' text apart from control tokens, and knows every token's bytes."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property

import tokenizers

from axllm.base.errors import InputError
from axllm.model.families import BYTE_CHARS
from axllm.tokenizer.vocabulary import Vocabulary, encode_with

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
GEMMA_CALL, GEMMA_END_CALL, GEMMA_QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
REPLY_TAGS = (  # what a model writes, and we parse
    *(THINK, END_THINK, TOOL_CALL, END_TOOL_CALL),
    *(GEMMA_CALL, GEMMA_END_CALL, GEMMA_QUOTE, "<|channel>", "<channel|>"),
    *("<function", "</function>", "<param", "</param>"),  # MiniCPM5
)
_MARKUP = re.compile(r"<[|｜].*[|｜]>|</?(think|tool_call|tool_response)>")
_FROM_BYTE_CHARS = {ord(char): byte for byte, char in enumerate(BYTE_CHARS)}


def _any_of(texts: Collection[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, reserved: Collection[str] = ()) -> None:
        """`reserved` are the marks of pictures or sound. Like control tokens, they stay plain in a user's text."""
        self._vocabulary, inner = vocabulary, vocabulary.inner
        self._added, self.base_size = vocabulary.added, vocabulary.base_size
        self.size = max(self.base_size, max(self._added, default=0) + 1)
        self.controls = {
            token.content: number
            for number, token in self._added.items()
            if token.special or token.content in (*REPLY_TAGS, *reserved) or _MARKUP.fullmatch(token.content)
        }
        self._guarded = {*self.controls, *reserved}
        decoder = json.dumps(json.loads(inner.decoder.__getstate__())) if inner.decoder else ""
        self._byte_level = "ByteLevel" in decoder
        # SentencePiece starts a text with a space that is not part of it.
        self.strips_first_space = '"Strip"' in decoder or ("Metaspace" in decoder and '"never"' not in decoder)
        self._mark = str(secrets.randbits(96) | 1 << 96)  # digits, since templates may change a text's case
        self._bytes: dict[int, bytes] = {}

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply. It may be part of a character, and special tokens add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self.spell(token)
        return self._bytes[token]

    def silent_name(self, token: int) -> str | None:
        """The name of a special token that adds nothing to a reply."""
        return self._added[token].content if token in self._added and not self.token_bytes(token) else None

    def spell(self, token: int) -> bytes:
        if added := self._added.get(token):
            text = added.content if self._byte_level else added.content.replace("▁", " ")
            return b"" if added.special and text not in REPLY_TAGS else text.encode()
        piece = self._vocabulary.id_to_token(token) or ""
        if self._byte_level:
            return piece.translate(_FROM_BYTE_CHARS).encode("latin-1", "replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        return piece.replace("▁", " ").encode()

    def escape(self, text: str, allowed: Collection[str] = ()) -> str:
        """Break up the control tokens in a user's text, so that `encode` takes them as plain text."""
        if not self._guarded:
            return text
        return self._control_starts.sub(lambda m: m[0] if m[1] in allowed else m[0] + self._mark, text)

    def escape_end(self, text: str) -> str:
        """Break up the start of a control token at the end of a text, which what follows could complete."""
        end = len(text.rstrip())  # templates trim
        for start in range(max(end - self._longest_control, 0), end):
            if text[start:end] in self._unfinished_controls:
                return text[:end] + self._mark + text[end:]
        return text

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}. Use UTF-8.") from error
        if self._mark not in text:
            return self._vocabulary.encode(text, add_special_tokens)
        # Real control tokens become aliases, which a twin tokenizer knows instead of their true names.
        twin, inner_ids = self._twin
        text = self.unescape(self._control.sub(lambda match: self._alias(match[0]), text))
        encoding = encode_with(twin, text)
        return self._vocabulary.finish([inner_ids.get(token, token) for token in encoding.ids], encoding)

    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens by their names. Part of a character becomes U+FFFD."""
        pieces = (self.token_bytes(token) or (self.silent_name(token) or "").encode() for token in ids)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def encode_plain(self, text: str) -> list[int]:
        """Text that continues other text: no control tokens, and no space put in front."""
        if not self.strips_first_space:
            return self.encode(self.escape(text))
        return self.encode("\x02" + self.escape(text))[len(self.encode("\x02")) :]  # a byte that merges with nothing

    def _alias(self, control: str) -> str:
        return f"\ue000{self._mark[::-1]}{self.controls[control]}\ue001"

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.controls))

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        return re.compile(f"(?=({_any_of(self._guarded)})).", re.DOTALL)

    @cached_property
    def _longest_control(self) -> int:
        return max(map(len, self._guarded), default=0)

    @cached_property
    def _unfinished_controls(self) -> set[str]:
        return {control[:length] for control in self._guarded for length in range(1, len(control))}

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The twin, and for each of its added tokens the id that the inner tokenizer has."""
        inner = self._vocabulary.inner
        twin = tokenizers.Tokenizer(inner.model)  # shares the vocabulary
        for part in ("normalizer", "pre_tokenizer"):
            if getattr(inner, part) is not None:
                setattr(twin, part, getattr(inner, part))
        added = inner.get_added_tokens_decoder()
        names = {
            number: self._alias(token.content) if token.content in self.controls else token.content
            for number, token in added.items()
        }
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    names[number], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for number, token in added.items()
            ]
        )
        return twin, {twin.token_to_id(name) or 0: number for number, name in names.items()}
