"""The packed vocabulary and its file. The `tokenizers` library, with the whole vocabulary, is the reference."""

import io
import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, processors

from axllm.tokenizer import packing
from axllm.tokenizer.conversion import Converted
from axllm.tokenizer.packing import cached
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.tokenizer.vocabulary import PackedVocabulary, Vocabulary
from tests.support import ROOT, tiny
from tests.support.vocabularies import CONTROLS, TELLING, small_tokenizer


def packed(whole):
    file = io.BytesIO()
    packing.write(file, Converted(packing.pack(Vocabulary(whole))))
    return packing.read(file).vocabulary


def with_options(whole, **options):
    described = json.loads(whole.to_str())
    described["model"] |= options
    return tokenizers.Tokenizer.from_str(json.dumps(described))


def texts(whole, count=300):
    choose, prose = random.Random(0), (ROOT / "tools/data/prose.txt").read_text(encoding="utf-8")[:3000]
    added = [token.content for token in whole.get_added_tokens_decoder().values()]
    odd = [TELLING, "𠮷", "渡轮", "e\u0301", "\0", "\x04", " " * 70, "o" * 70, "<0x41>", "\n", "▁", *added]
    yield from ("", prose)
    for _ in range(count):
        tokens = [whole.decode([choose.randrange(whole.get_vocab_size())]) for _ in range(8)]
        yield "".join(choose.sample([*tokens, *choose.sample(odd, 3), prose[choose.randrange(3000) :][:40]], 12))


def assert_same(whole):
    vocabulary = packed(whole)
    assert isinstance(vocabulary, PackedVocabulary)
    guarded, guarded_whole = Tokenizer(vocabulary), Tokenizer(Vocabulary(whole))
    for text in texts(whole):
        for special in (False, True):
            assert vocabulary.encode(text, special) == whole.encode(text, add_special_tokens=special).ids
        assert guarded.encode(text + guarded.escape(text)) == guarded_whole.encode(text + guarded_whole.escape(text))
    for number in range(whole.get_vocab_size() + 2):
        assert vocabulary.id_to_token(number) == whole.id_to_token(number)
    assert all(vocabulary.token_to_id(token) == number for token, number in whole.get_vocab().items())
    assert vocabulary.token_to_id("no such token") is None


@pytest.mark.parametrize("family", CONTROLS)
def test_each_familys_rules(family):
    whole = small_tokenizer(family, 700)
    whole.add_tokens([AddedToken("ferry", lstrip=True), AddedToken("the", single_word=True), "oo"])
    first, last = CONTROLS[family][:2]
    ends = [(token, whole.token_to_id(token)) for token in (first, last)]
    whole.post_processor = processors.TemplateProcessing(single=f"{first} $A {last}", special_tokens=ends)
    assert_same(whole)


def test_a_real_tokenizer(smol):
    assert_same(tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json")))


def test_words_that_no_merge_reaches_as_in_llama_3():
    whole = small_tokenizer("Qwen3_5", 700)
    merges = json.loads(whole.to_str())["model"]["merges"]
    assert_same(with_options(whole, merges=merges[::2], ignore_merges=True))


@pytest.mark.parametrize("seed", range(20))
def test_merges_in_any_order_and_unknown_letters(seed):
    choose, tokens, merges = random.Random(seed), ["a", "b", "c"], []
    for _ in range(30):
        merges.append((choose.choice(tokens[:12]), choose.choice(tokens[:12])))
        tokens = list(dict.fromkeys([*tokens, "".join(merges[-1])]))
    choose.shuffle(merges)
    vocab = {token: number for number, token in enumerate([*tokens, "<unk>"])}
    whole = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=bool(seed % 2)))
    vocabulary = packed(whole)
    assert isinstance(vocabulary, PackedVocabulary)
    for _ in range(100):
        text = "".join(choose.choices("aaaabbbccx", k=choose.randrange(50)))
        assert vocabulary.encode(text, False) == whole.encode(text).ids


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("?", 0.0), ("a", -1.0), ("b", -1.0), ("ab", -1.5)], 0),
        models.BPE({"a": 0, "b</w>": 1, "ab</w>": 2}, [("a", "b</w>")], end_of_word_suffix="</w>"),
        models.BPE({"a": 0, "<0x62>": 1, "a<0x62>": 2}, [("a", "<0x62>")], byte_fallback=True),
        models.BPE({"a": 0, "ab": 1}, [], ignore_merges=True),
    ],
)
def test_other_kinds_stay_with_the_library(model):
    whole = tokenizers.Tokenizer(model)
    whole.pre_tokenizer = pre_tokenizers.Whitespace()
    assert packed(whole).encode("ab ab", False) == whole.encode("ab ab").ids


class Source:
    """A tokenizer's file, which counts how often it is parsed."""

    def __init__(self, path):
        self.path, self.parsed = path, 0
        tiny.tokenizer().save(str(path))

    def load(self):
        return cached([self.path], "", self.parse)

    def parse(self):
        self.parsed += 1
        return Converted(Vocabulary(tokenizers.Tokenizer.from_file(str(self.path))), [3], "<s>\n", "Qwen3")


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "tokenizer.json")


def test_a_file_is_parsed_once_and_again_when_it_changes(source):
    assert source.load()[1:] == source.load()[1:] == ([3], "<s>\n", "Qwen3")
    assert source.parsed == 1
    assert source.load().vocabulary.inner.get_vocab_size(with_added_tokens=False) == 256  # the bytes alone
    source.path.write_bytes(source.path.read_bytes().replace(b"im_start", b"im_begin"))
    assert source.load().vocabulary.token_to_id("<|im_begin|>") == tiny.tokenizer().token_to_id("<|im_start|>")


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-900], lambda x: x[:-900] + b"\xff" + x[-899:]])
def test_a_damaged_copy_is_made_again(source, damage, tmp_path):
    source.load()
    (path,) = (tmp_path / "user-cache").rglob("*.packed")
    good = path.read_bytes()
    path.write_bytes(damage(good))
    source.load()
    assert (source.parsed, path.read_bytes()) == (2, good)


def test_a_cache_that_cannot_be_written_only_warns(source, tmp_path, caplog):
    (tmp_path / "user-cache").write_text("not a folder")
    assert source.load().vocabulary.encode("the ferry", False) == tiny.tokenizer().encode("the ferry").ids
    assert "cannot be kept" in caplog.text
