"""A tokenizer's tokens, and the way from text to their ids."""

import tokenizers

_LONG_TEXT = 1 << 16  # characters


def encode_with(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
    """Only a batch lets other Python threads run meanwhile. It starts a pool of threads, so it is for long texts."""
    if len(text) > _LONG_TEXT:
        return inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    return inner.encode(text, add_special_tokens=add_special_tokens)


def _remember_no_words(model: tokenizers.models.Model) -> None:
    """In tokenizers 0.23, BPE's word cache outlives its model, so each load would leave megabytes behind."""
    if isinstance(model, tokenizers.models.BPE) and hasattr(model, "_resize_cache"):
        model._resize_cache(0)


class Vocabulary:
    """All of it is held by the `tokenizers` library. `PackedVocabulary` is the quicker and smaller kind."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_truncation()
        inner.no_padding()
        _remember_no_words(inner.model)
        self.inner = inner
        self.added = inner.get_added_tokens_decoder()  # by id
        self.base_size = inner.get_vocab_size(with_added_tokens=False)

    def id_to_token(self, number: int) -> str | None:
        return self.inner.id_to_token(number)

    def token_to_id(self, token: str) -> int | None:
        return self.inner.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_with(self.inner, text, add_special_tokens).ids

    def finish(self, inner_ids: list[int], encoding: tokenizers.Encoding) -> list[int]:
        """The model's ids for the ids that `inner` gives a text. The encoding tells where its words begin."""
        return inner_ids
