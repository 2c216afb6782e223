"""Which speech model a folder holds, and what Whisper's files say in both of their forms."""

import json
import random
import shutil

import pytest
from tokenizers import Tokenizer

from axllm import LLM, Embedder, ModelError, Transcriber
from axllm.model.locate import locate
from tests.support.emulator.whisper import compile_whisper


def describe(folder, build=None, chip=None):
    return locate(str(folder), None, build, lambda: chip)


@pytest.fixture(scope="module")
def build(whisper_tiny, tmp_path_factory):
    return compile_whisper(whisper_tiny, tmp_path_factory.mktemp("whisper") / "tiny")


@pytest.fixture
def copy(build, tmp_path):
    return shutil.copytree(build, tmp_path / "copy")


def test_both_forms_give_the_tokens_and_text_of_the_checkpoints_own_tokenizer(whisper_tiny, build):
    reference = Tokenizer.from_file(str(whisper_tiny / "tokenizer.json"))
    generation = json.loads((whisper_tiny / "generation_config.json").read_text())
    words = ["Küche", " Flur", "'ll", "  ", "\n", "打开厨房的灯", "🙂", " 12345", "...", "привет", " the", "\t"]
    chance = random.Random(0)
    texts = ["".join(chance.choices(words, k=8)) for _ in range(100)]
    names = {"sot": "startoftranscript", "eot": "endoftext", "sot_prev": "startofprev", "no_speech": "nocaptions"}
    names |= {"transcribe": "transcribe", "translate": "translate", "no_timestamps": "notimestamps"}
    for files in (describe(whisper_tiny), describe(build)):
        for text in texts:
            ids = reference.encode(text, add_special_tokens=False).ids
            assert (files.text.encode(text), files.text.decode([files.sot, *ids, files.eot])) == (ids, text)
        assert max(files.text.encode("<|endoftext|><|1.00|>")) < files.eot
        assert all(getattr(files, key) == reference.token_to_id(f"<|{name}|>") for key, name in names.items())
        assert {f"<|{code}|>": token for code, token in files.languages.items()} == generation["lang_to_id"]
        assert (files.bands, files.layers, files.width, files.context, files.vocab) == (80, 4, 384, 448, 51865)


def test_sizes_that_share_a_folder_are_chosen_by_name(copy):
    for path in list(copy.iterdir()):
        shutil.copy(path, path.with_name(path.name.replace("tiny", "base")))
    with pytest.raises(ModelError, match="several builds: base, tiny"):
        describe(copy)
    assert describe(copy, "base").decoder.name == "base-decoder.axmodel"


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tiny-tokens.txt", lambda text: text[: text.index(" 9000\n") + 6], "lacks some of this model's 50257"),
        ("tiny-tokens.txt", lambda text: text + "x", "damaged"),
        ("tiny-tokens.txt", lambda text: "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tiny_config.json", lambda text: text.replace('"n_mels"', '"bands"'), "lacks 'n_mels'"),
        ("tiny_config.json", lambda text: text.replace('"af,', '"'), "98 language codes for 99"),
        ("tiny_config.json", lambda text: text.replace('"translate": 50358', '"translate": 7'), "'translate' is 7"),
        ("tiny_config.json", lambda text: text.replace("51865", "50300"), "beyond its vocabulary"),
    ],
)
def test_a_damaged_file_is_named(copy, file, change, message):
    (copy / file).write_text(change((copy / file).read_text()))
    with pytest.raises(ModelError, match=message):
        describe(copy)


def test_a_model_for_the_other_job_is_refused_with_what_to_use(whisper_tiny, build, checkpoint, compiled, tmp_path):
    qwen = shutil.copytree(compiled, tmp_path / "qwen")
    (qwen / "conv_frontend.axmodel").touch()
    for folder in (whisper_tiny, build, qwen):
        for kind in (LLM, Embedder):
            with pytest.raises(ModelError, match="Use Transcriber, or 'axllm transcribe'"):
                kind(folder)
    with pytest.raises(ModelError, match="not a speech model"):
        Transcriber(checkpoint)


def test_a_chat_model_still_loads_beside_other_speech_models(compiled, tmp_path):
    folder = shutil.copytree(compiled, tmp_path / "assistant")
    for name in ("sensevoice/am.mvn", "cosyvoice/flow.axmodel", "whisper/tiny-decoder.axmodel"):
        (folder / name).parent.mkdir()
        (folder / name).touch()
    assert describe(folder).layers
