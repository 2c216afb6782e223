"""Pack a tokenizer, and keep it on disk in that form. Making one takes seconds on a desktop, and longer on a board."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import numpy as np
import tokenizers
import xxhash

from axllm.base.errors import ModelError
from axllm.base.files import atomic_write, file_digest, user_cache_dir
from axllm.base.tensors import Array, return_free_memory
from axllm.model.families import BYTE_CHARS
from axllm.tokenizer.conversion import Converted
from axllm.tokenizer.vocabulary import PackedVocabulary, Tables, Traits, Vocabulary, pair_of

_FORMAT = 4  # change this when the result of a conversion or of packing changes
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_UNUSUAL_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
_SAMPLE = " The ferry's 1,234 seats:\n\n\tif (x != y) {  return;  }  Größe, नमस्ते, 渡轮九点出发。𠮷 👩‍🚀 aaaaaaa "

log = logging.getLogger(__name__)


def cached(files: Sequence[Path], family: str, convert: Callable[[], Converted]) -> Converted:
    """Calls `convert` only if no earlier call had files of the same content, and the same family."""
    name = _name(files, family)
    path = user_cache_dir() / "tokenizers" / f"{name}.packed"
    with suppress(Exception):  # it is missing, or damaged: zipfile checks each part, and raises errors of many types
        return read(path)
    converted = convert()
    try:
        if _name(files, family) == name:  # else a file was replaced meanwhile
            with atomic_write(path, private=True) as file:  # first: packing only pays if it can be kept
                converted = converted._replace(vocabulary=pack(converted.vocabulary))
                write(file, converted)
    except OSError as error:
        log.warning("The tokenizer cannot be kept in %s, so every start is slower: %s.", path.parent, error.strerror)
    return_free_memory()  # parsing a tokenizer frees over 100 MiB in small pieces
    return converted


def _name(files: Sequence[Path], family: str) -> str:
    try:
        digests = [(file.name if len(files) > 1 else "", file_digest(file).hex()) for file in files]
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return xxhash.xxh3_128_hexdigest(json.dumps([_FORMAT, tokenizers.__version__, family, digests]).encode())


def write(file: IO[bytes], converted: Converted) -> None:
    """An uncompressed zip of the library's JSON, each table, and the other facts."""
    vocabulary, *facts = converted
    tables, traits = {}, None
    if isinstance(vocabulary, PackedVocabulary):
        tables, traits = vocabulary.tables._asdict(), vocabulary.traits
    parts = {name: table.tobytes() for name, table in tables.items()}
    parts["inner"] = converted.vocabulary.inner.to_str().encode()
    parts["facts"] = json.dumps([facts, traits, {name: table.dtype.str for name, table in tables.items()}]).encode()
    with ZipFile(file, "w") as archive:
        for name, part in parts.items():
            archive.writestr(ZipInfo(name), part)


def read(file: Path | IO[bytes]) -> Converted:
    with ZipFile(file) as archive:
        facts, traits, dtypes = json.loads(archive.read("facts"))
        inner = tokenizers.Tokenizer.from_buffer(archive.read("inner"))
        tables = [np.frombuffer(archive.read(name), dtype) for name, dtype in dtypes.items()]
    return Converted(PackedVocabulary(inner, Tables(*tables), Traits(*traits)) if traits else Vocabulary(inner), *facts)


def pack(whole: Vocabulary) -> Vocabulary:
    """The packed form, if there is one and it encodes a sample just as the library does. Else `whole` itself."""
    if not isinstance(whole.inner.model, tokenizers.models.BPE):
        return whole
    packed = _pack_bpe(whole, json.loads(whole.inner.to_str()))
    spread = [number for number in range(0, whole.base_size, whole.base_size // 300 + 1) if whole.id_to_token(number)]
    added = "a b".join(token.content for token in list(whole.added.values())[:300])
    texts = _SAMPLE, whole.inner.decode(spread), added, ""
    if packed and all(packed.encode(text, True) == whole.encode(text, True) for text in texts):
        return packed
    return whole


def _pack_bpe(whole: Vocabulary, described: dict[str, Any]) -> PackedVocabulary | None:
    model = described["model"]
    vocab: dict[str, int] = model["vocab"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    # These spell a character that has no token.
    stand_ins = {x for x in vocab if len(x) > 1 and (x == model["unk_token"] or _BYTE_TOKEN.fullmatch(x))}
    whole_words = bool(model.get("ignore_merges"))
    if (
        any(model.get(option) for option in _UNUSUAL_OPTIONS)
        or max(vocab.values(), default=0) >= 2 * len(vocab)  # the tables have a place for every id
        or any(left in stand_ins or right in stand_ins for left, right in merges)
        or (whole_words and not _spells_every_byte(described))
    ):
        return None

    alphabet = [token for token in vocab if len(token) == 1 or token in stand_ins]
    bare_model = model | {"vocab": {x: n for n, x in enumerate(alphabet)}, "merges": [], "ignore_merges": False}
    speller = tokenizers.Tokenizer.from_str(json.dumps(described | {"model": bare_model, "post_processor": None}))
    names = dict(enumerate(alphabet)) | {n: token.content for n, token in speller.get_added_tokens_decoder().items()}
    true_ids = np.array([whole.token_to_id(names[number]) for number in range(len(names))], np.uint32)

    count = max([*vocab.values(), *whole.added]) + 1
    tokens = [(whole.id_to_token(number) or "").encode() for number in range(count)]
    tables = Tables(
        np.frombuffer(b"".join(tokens), np.uint8),
        np.cumsum([0, *map(len, tokens)], dtype=np.uint32),
        np.array(sorted(vocab.values(), key=tokens.__getitem__), np.uint32),
        true_ids,
        *_merge_tables(vocab, merges),
    )
    return PackedVocabulary(speller, tables, Traits(whole.base_size, *_special_ends(whole), whole_words))


def _spells_every_byte(described: dict[str, Any]) -> bool:
    """Whether a word's letters always tell its text."""
    is_byte_level = '"ByteLevel"' in json.dumps(described["pre_tokenizer"])
    return is_byte_level and all(char in described["model"]["vocab"] for char in BYTE_CHARS)


def _merge_tables(vocab: dict[str, int], merges: list[list[str]]) -> tuple[Array, Array, Array, Array]:
    """`Tables`' pairs, ranks, results and neighbours."""
    lefts, rights = [left for left, _ in merges], [right for _, right in merges]

    def ids(tokens: list[str]) -> Array:
        return np.array([vocab.get(token, 0) for token in tokens], np.uint32)  # no text gives a missing letter

    pairs = pair_of(ids(lefts), ids(rights))
    ranks = np.argsort(pairs).astype(np.uint32)
    results = ids([left + right for left, right in merges])
    neighbours = pair_of(ids([left[-1:] for left in lefts]), ids([right[:1] for right in rights]))
    return pairs[ranks], ranks, results[ranks], np.unique(neighbours)


def _special_ends(whole: Vocabulary) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a text."""
    encoding = whole.inner.encode(_SAMPLE, add_special_tokens=True)
    of_text = [at for at, word in enumerate(encoding.word_ids) if word is not None] or [0]
    return encoding.ids[: of_text[0]], encoding.ids[of_text[-1] + 1 :]
