"""pull, list, rm and completion, with the real hub client and a hub on the loopback address."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pexpect
import pytest
from huggingface_hub import constants

from axllm import Embedder, InputError, ModelError
from axllm.model.store import plan_removal
from tests import support
from tests.support import COMMAND, ROOT
from tests.support.embedding_models import TEXTS, embedding_build, write_embedding_checkpoint
from tests.support.mock_hub import TOKEN, MockHub

ORIGINAL = "Qwen/Qwen3-Embedding-0.6B"


@pytest.fixture(autouse=True)
def hub(isolated, checkpoint, compiled, tmp_path, monkeypatch):
    server = MockHub({"maker/tiny": compiled, "lab/tiny": checkpoint, "lab/secret": checkpoint}, ["lab/secret"])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))  # this process has read HF_HOME already
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def leave(tmp_path, monkeypatch):
    """Call it to go to a directory that has no ./models."""
    (tmp_path / "elsewhere").mkdir()
    return lambda: monkeypatch.chdir(tmp_path / "elsewhere")


def axllm(*arguments, **keywords):
    """Whatever may download gets a process, since the hub's client reads its variables when it is imported."""
    keywords.setdefault("process", arguments[0] not in ("list", "rm"))
    return support.axllm(*arguments, **keywords)


def pull(repo, **env):
    return Path(axllm("pull", repo, env=env).stdout.strip())


def download_elsewhere(repo, names="list_repo_files(repo)", folder=None):
    """As another program would, with the hub's client."""
    code = f"""
from huggingface_hub import hf_hub_download, list_repo_files
repo = {repo!r}
for name in {names}:
    hf_hub_download(repo, name, local_dir={folder!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def listed(**keywords):
    return json.loads(axllm("list", "--json", **keywords).stdout)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("place", ["models", "sd-card", "hf"])
def test_a_model_is_pulled_found_from_elsewhere_listed_and_removed(place, hub, leave, load, checkpoint, tmp_path):
    (tmp_path / place).mkdir()
    folder = pull("lab/tiny", AXLLM_MODELS_DIR=place if place == "sd-card" else "")
    assert folder.is_relative_to(tmp_path / place)
    leave()
    hub.requests.clear()
    assert load("tiny").backend == load("lab/tiny").backend == "sim"
    [model] = listed()
    assert (model["name"], model["kind"], model["folder"]) == ("lab/tiny", "checkpoint", str(folder))
    assert model["bytes"] == pytest.approx(sum(map(len, contents(checkpoint).values())), abs=4096)
    assert hub.requests == []
    assert pull("lab/tiny") == folder

    assert "--yes" in axllm("rm", "tiny", stdin="y\n", status=1).stderr
    axllm("rm", "tiny", "--yes")
    assert (folder.exists(), listed()) == (False, [])
    assert sum(map(len, contents(tmp_path / place).values())) < 4096  # the space is really free


def test_a_folder_with_no_note_is_found_once_listed_and_can_be_removed(leave, load):
    download_elsewhere("lab/tiny", folder="models/tiny")
    Path("models/tiny/.axllm-repo").write_text("lab/tiny")  # all that version 0.1.0 leaves
    folder = Path("models/tiny").absolute()
    assert "lab/tiny" in axllm("list").stdout
    leave()
    assert load("tiny").backend == "sim"
    axllm("rm", "lab/tiny", "-y")
    assert not folder.exists()


def test_two_models_of_one_name_are_never_guessed_between(card, load):
    pull("maker/tiny")
    assert load("tiny").backend == "native"
    pull("lab/tiny")
    with pytest.raises(ModelError, match="lab/tiny, maker/tiny"):
        load("tiny")
    assert "Several models" in axllm("rm", "tiny", "-y", status=1).stderr
    axllm("rm", "lab/tiny", "-y")
    assert [model["name"] for model in listed()] == ["maker/tiny"]


def test_rm_asks_in_a_terminal():
    folder = pull("lab/tiny")
    for answer, stays in (("", True), ("y", False)):
        terminal = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "rm", "tiny"], encoding="utf-8", timeout=60)
        terminal.expect(r"Delete lab/tiny \(.* MiB\) from .*\[y/N\]")
        terminal.sendline(answer)
        terminal.expect(pexpect.EOF)
        terminal.close()
        assert (folder.exists(), terminal.exitstatus) == (stays, int(stays))


def test_rm_keeps_what_the_user_added_changed_or_linked(tmp_path):
    Path("models").mkdir()
    folder = pull("lab/tiny")
    (folder / "notes.txt").write_text("mine")
    (folder / "config.json").write_text("edited")
    os.utime(folder / "config.json", (time.time() + 60,) * 2)
    outside = tmp_path / "outside"
    (outside / "empty").mkdir(parents=True)
    (folder / "model.safetensors").rename(outside / "weights")
    (folder / "model.safetensors").symlink_to(outside / "weights")
    (folder / "linked").symlink_to(outside)
    assert "notes.txt" in axllm("rm", "tiny", "-y").stderr
    assert sorted(os.listdir(folder)) == ["config.json", "linked", "model.safetensors", "notes.txt"]
    assert sorted(os.listdir(outside)) == ["empty", "weights"]


def test_rm_goes_by_content_where_a_file_is_older_than_its_download():
    Path("models").mkdir()
    folder = pull("lab/tiny")
    (folder / "model.safetensors").write_text("my own, trained last year")
    for name in ("model.safetensors", "config.json"):
        os.utime(folder / name, (10**9,) * 2)
    axllm("rm", "tiny", "-y")
    assert os.listdir(folder) == ["model.safetensors"]


def test_rm_refuses_what_is_not_its_own_and_then_deletes_nothing(checkpoint, tmp_path):
    shutil.copytree(checkpoint, "models/mine")
    folder = pull("lab/tiny")
    Path("models/link").symlink_to(shutil.copytree(folder, tmp_path / "backup"))
    download_elsewhere("maker/tiny")
    before = contents(tmp_path / "models"), contents(tmp_path / "backup"), contents(tmp_path / "hf")
    assert "did not download" in axllm("rm", "-y", folder, "mine", status=1).stderr
    refusals = {"link": "symbolic link", "models/link/": "symbolic link", "maker/tiny": "hf cache rm"}
    for name, cause in (refusals | dict.fromkeys(["", ".", "..", "models", "backup"], "no model")).items():
        with pytest.raises(InputError, match=cause):
            plan_removal(name)
    assert (contents(tmp_path / "models"), contents(tmp_path / "backup"), contents(tmp_path / "hf")) == before


def test_pulling_what_another_program_cached_does_not_make_it_ours():
    download_elsewhere("lab/tiny", ["tokenizer.json"])
    folder = pull("lab/tiny")
    assert "Another program" in axllm("rm", "tiny", "-y", status=1).stderr
    assert (folder / "tokenizer.json").exists()


def test_a_download_leaves_the_users_folders_alone_when_they_have_both_names(tmp_path):
    for name in ("tiny", "lab--tiny"):
        Path("models", name).mkdir(parents=True)
    assert pull("lab/tiny").is_relative_to(tmp_path / "hf")
    assert contents(tmp_path / "models") == {}


def test_a_gated_repository_says_so_and_opens_with_a_token():
    for token in ("", "hf_other"):
        error = axllm("pull", "lab/secret", env={"HF_TOKEN": token}, status=1).stderr
        assert "lab/secret is gated" in error and "HF_TOKEN" in error
    assert (pull("lab/secret", HF_TOKEN=TOKEN) / "model.safetensors").exists()
    assert "no such repository" in axllm("pull", "lab/typo", status=1).stderr


def test_a_repository_of_gguf_files_says_so_before_any_is_fetched(hub, tmp_path):
    hub.repos["lab/small-GGUF"] = folder = tmp_path / "gguf"
    folder.mkdir()
    (folder / "Small-Q4.GGUF").write_bytes(b"GGUF")
    assert "Small-Q4.GGUF is a GGUF file" in axllm("pull", "lab/small-GGUF", status=1).stderr
    assert not [path for path in hub.requests if "resolve" in path]


def test_a_hub_that_cannot_be_reached_suggests_a_mirror(monkeypatch):
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "Check the mirror" in axllm("pull", "lab/tiny", env=offline, status=1).stderr
    monkeypatch.delenv("HF_ENDPOINT")
    assert "set HF_ENDPOINT" in axllm("pull", "lab/tiny", env=offline, status=1).stderr


def test_weights_that_are_stored_with_xet_come_through_the_mirror(hub, checkpoint):
    hub.xet = True
    assert contents(pull("lab/tiny")) == contents(checkpoint)


def test_a_variable_in_the_hubs_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("DISK", str(tmp_path / "disk"))
    monkeypatch.setenv("HF_HOME", "$DISK/hf")
    folder = pull("lab/tiny")
    assert folder.is_relative_to(tmp_path / "disk")
    assert [model["folder"] for model in listed(process=True)] == [str(folder)]


@pytest.fixture
def normless(hub, tmp_path):
    """An embedding build without its final norm. The hub has its original checkpoint."""
    hub.repos[ORIGINAL] = original = write_embedding_checkpoint(tmp_path / "original")
    return embedding_build(original, tmp_path / "normless", norm_output=None)


def assert_own_vectors(model, **settings):
    expected = json.loads((ROOT / "tests/data/vectors.json").read_text())["qwen3"]
    with Embedder(model, **settings) as embedder:
        assert np.linalg.norm(embedder.encode(TEXTS) - expected, axis=1).max() < 0.03


@pytest.mark.parametrize(("repo", "place"), [("maker/Qwen3-Embedding-0.6B", "models"), ("maker/finder", "hf")])
def test_pull_reads_the_final_norm_from_the_original_checkpoint(card, hub, normless, repo, place):
    hub.repos[repo], hub.cards["maker/finder"] = normless, {"base_model": [ORIGINAL]}
    Path(place).mkdir()
    folder = pull(repo)
    assert hub.sent[ORIGINAL] < (hub.repos[ORIGINAL] / "model.safetensors").stat().st_size / 20
    assert_own_vectors(shutil.copytree(folder, "copy"))
    shutil.rmtree("copy")
    axllm("rm", repo, "-y")
    assert not folder.exists()


def test_a_tokenizers_hub_id_brings_the_final_norm(card, normless):
    axllm("inspect", normless, "--tokenizer", ORIGINAL)
    assert_own_vectors(normless, tokenizer=ORIGINAL)


def test_a_norm_that_cannot_be_fetched_fails_the_pull_and_is_fetched_by_the_next(card, hub, normless):
    repo = "maker/Qwen3-Embedding-0.6B"
    hub.repos[repo], hub.takes_ranges = normless, False
    assert f"reading its final norm from {ORIGINAL} failed" in axllm("pull", repo, status=1).stderr
    axllm("pull", repo, "--no-final-norm")
    hub.takes_ranges = True
    assert_own_vectors(pull(repo))


def test_a_folder_from_modelscope_opens_without_the_hub(card, load, compiled, hub):
    folder = shutil.copytree(compiled, Path("models/Tiny-0___6B"))  # its older clients write dots like this
    (folder / "configuration.json").write_text('{"framework": "pytorch", "task": "text-generation"}')
    (folder / ".msc").write_bytes(b"\x80\x04].")
    shutil.copytree(compiled, folder / "._____temp")
    (folder / "qwen2_p16_l9_together.axmodel.incomplete").touch()
    assert load(folder.name).generate("Hello", max_tokens=2).token_ids
    assert hub.requests == []


def test_names_complete_in_bash_without_slow_imports(leave):
    Path("models/tidy").mkdir(parents=True)
    pull("lab/tiny")

    def complete(*words):
        script = f"""
            eval "$(_AXLLM_COMPLETE=bash_source axllm)"
            COMP_WORDS=(axllm {" ".join(words)}) COMP_CWORD={len(words)}
            _axllm_completion axllm
            echo "${{COMPREPLY[@]}}"
        """
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-c", script], env=env | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert imported & {"click", "numpy", "rich", "tokenizers", "huggingface_hub.hf_api"} == {"click"}
        return done.stdout.split()

    assert complete("chat", "ti") == ["tidy", "tiny"]
    leave()
    assert complete("rm", "l") == complete("cache", "build", "l") == ["lab/tiny"]


def publish(hub, tmp_path, names):
    """A repository of empty files."""
    folder = hub.repos["maker/speech"] = tmp_path / "published"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def fetched(hub):
    return {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path}


def test_one_size_of_whisper_is_downloaded_for_this_chip(hub, card, tmp_path):
    parts = ("_config.json", "-tokens.txt", "-encoder.axmodel", "-decoder.axmodel")
    places = [f"models-{chip}/{size}/{size}" for chip in ("ax650", "ax630c") for size in ("tiny", "small")]
    publish(hub, tmp_path, [place + part for place in places for part in parts] + ["models-onnx/tiny-decoder.onnx"])
    assert "models-ax650/small, models-ax650/tiny. Choose" in axllm("pull", "maker/speech", status=1).stderr
    assert "axllm transcribe" in axllm("chat", "maker/speech", "--build", "tiny", status=1).stderr
    assert not fetched(hub)
    axllm("pull", "maker/speech", "--build", "small")
    assert fetched(hub) == {f"models-ax650/small/small{part}" for part in parts}
    assert [(model["kind"], model["speech"]) for model in listed()] == [("compiled", "whisper")]


def test_qwen3_asr_is_downloaded_with_its_encoders(hub, tmp_path):
    names = {"conv_frontend.axmodel", "encoder.axmodel", "qwen3_asr_p64_l0_together.axmodel", "qwen3_asr_post.axmodel"}
    names |= {"tokenizer/tokenizer_config.json", "qwen3_tokenizer.txt", "model.embed_tokens.weight.bfloat16.bin"}
    publish(hub, tmp_path, [*names, "demo.wav"])
    pull("maker/speech")
    assert fetched(hub) == names
    assert "compiled, speech" in axllm("list").stdout


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("SenseVoice", ["ax650/sensevoice.axmodel", "am.mvn", "tokens.txt"]),
        ("Whisper's older form", ["tiny-encoder.axmodel", "tiny-decoder-main.axmodel", "tiny-decoder-loop.axmodel"]),
        ("CosyVoice", ["qwen2_p128_l0_together.axmodel", "llm.speech_embedding.float16.bin"]),
        ("Qwen3-TTS", ["talker/qwen3_tts_talker_p128_l0_together.axmodel"]),
    ],
)
def test_other_speech_models_are_refused_by_name_before_a_download(name, files, hub, tmp_path):
    folder = publish(hub, tmp_path, files)
    assert f"is {name}" in axllm("pull", "maker/speech", status=1).stderr
    assert not fetched(hub)
    assert f"is {name}" in support.axllm("chat", folder, status=1).stderr
