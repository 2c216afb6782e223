"""transcribe, and the other commands on a speech model."""

import json
import shutil
from pathlib import Path

import pexpect
import pytest

from axllm import Transcriber, Transcript
from axllm.cli import transcribe
from axllm.sim.whisper import SimWhisper
from tests.support import COMMAND, axllm, recordings, tiny_qwen3_asr
from tests.support.emulator.whisper import compile_whisper

LIGHT, QUESTION = recordings.path("light"), recordings.path("question")


@pytest.fixture(scope="module")
def build(whisper_tiny, tmp_path_factory):
    return compile_whisper(whisper_tiny, tmp_path_factory.mktemp("whisper"))


def test_without_a_model_the_default_hears_each_file_and_a_bad_one_loses_no_other(whisper_tiny, monkeypatch):
    monkeypatch.setattr(transcribe, "DEFAULT_MODEL", str(whisper_tiny))
    Path("notes.wav").write_text("not a recording")
    done = axllm("transcribe", "lost.mp3", "notes.wav", LIGHT, "--format", "json", status=1)
    heard = json.loads(done.stdout)
    assert (heard["file"], heard["text"], heard["language"]) == (str(LIGHT), recordings.TEXTS["light"], "en")
    assert heard["segments"][0]["end"] <= heard["duration"]
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["Error in lost.mp3", "Error in notes.wav"]


def test_a_terminal_shows_a_bar_and_then_the_text(whisper_tiny):
    command = [*COMMAND, "transcribe", str(whisper_tiny), str(QUESTION)]
    child = pexpect.spawn(command[0], command[1:], timeout=120)
    child.expect("Seconds")
    child.expect("capital of France")
    child.expect(pexpect.EOF)


def test_subtitles_are_written_for_each_file_and_replace_nothing(whisper_tiny):
    command = ("transcribe", whisper_tiny, LIGHT, "--format", "srt", "--language", "en", "-o", "out")
    assert axllm(*command).stdout == "out/light.srt\n"
    number, times, text = Path("out/light.srt").read_text().strip().splitlines()
    assert (number, times[:7], text) == ("1", "00:00:0", recordings.TEXTS["light"])
    assert "exists already" in axllm(*command, status=1).stderr


def test_the_flags_reach_the_model_and_its_text_stays_text(whisper_tiny, monkeypatch):
    asked = []

    def hear(self, audio, **request):
        asked.append((request["language"], request["prompt"], request["translate"]))
        return Transcript("a\x1b]0;title\x07b", "de", 1.0, [])

    monkeypatch.setattr(Transcriber, "transcribe", hear)
    done = axllm("transcribe", whisper_tiny, LIGHT, QUESTION, "--language", "de", "--prompt", "Flur", "--translate")
    assert done.stdout == f"{LIGHT}: a]0;titleb\n{QUESTION}: a]0;titleb\n"
    assert set(asked) == {("de", "Flur", True)}


def test_a_mistake_is_told_once(whisper_tiny, checkpoint):
    shutil.copy(LIGHT, "light.mp3")
    for arguments, message in [
        (("transcribe", "lost.wav"), "no file lost.wav"),
        (("transcribe", whisper_tiny), "Give the files after the model"),
        (("transcribe", checkpoint, LIGHT), "not a speech model"),
        (("transcribe", whisper_tiny, LIGHT, QUESTION, "--language", "elvish"), "no language 'elvish'"),
        (("transcribe", LIGHT, QUESTION, "--format", "vtt"), "--output-dir"),
        (("transcribe", LIGHT, "light.mp3", "-o", "out"), "would be written to out/light.txt"),
        (("bench", whisper_tiny), "--audio FILE"),
        (("bench", whisper_tiny, "--audio", LIGHT, "--concurrency", "2"), "takes no --concurrency"),
    ]:
        [line] = axllm(*arguments, status=1).stderr.splitlines()
        assert message in line


def test_inspect_needs_no_driver(build):
    facts = json.loads(axllm("inspect", build, "--json").stdout)
    assert (facts["speech"], facts["encoder"]["inputs"]) == ("whisper", {"mel": "float32 [1, 80, 3000]"})
    assert "self k: float32 [4, 1, 448, 384]" in axllm("inspect", build).stdout


def test_bench_gives_the_real_time_factor(whisper_tiny):
    report = json.loads(axllm("bench", whisper_tiny, "--audio", LIGHT, "--runs", 1, "--warmup", 0, "--json").stdout)
    seconds = len(recordings.samples("light")) / recordings.RATE
    assert report["real_time_factor"] == pytest.approx(report["transcription_time"] / seconds, rel=0.02)


def statuses(*arguments, status=0):
    report = json.loads(axllm("doctor", *arguments, "--json", status=status).stdout)
    return {check["check"]: check["status"] for check in report["checks"]}, report["verdict"]


def test_doctor_passes_a_whisper_on_a_card(build, whisper_tiny, card):
    found, verdict = statuses(build, "--reference", whisper_tiny)
    assert {found[check] for check in ("speech", "hand-over", "a later window", "reference")} == {"ok"}
    assert "axllm transcribe" in verdict


def test_doctor_fails_a_whisper_whose_decoder_does_not_get_the_sound(whisper_tiny, monkeypatch):
    encode, windows = SimWhisper._encode, []

    def encode_only_the_first(self, mel):
        windows.append(mel)
        if len(windows) == 1:
            encode(self, mel)

    monkeypatch.setattr(SimWhisper, "_encode", encode_only_the_first)
    assert statuses(whisper_tiny, status=1)[0]["hand-over"] == "FAILED"


def test_doctor_and_inspect_know_qwen3_asr(card, tmp_path):
    folder = tiny_qwen3_asr.write_build(tiny_qwen3_asr.write_checkpoint(tmp_path / "original"), tmp_path / "asr")
    found, verdict = statuses(folder)
    assert (found["speech"], found["a later window"], "axllm transcribe" in verdict) == ("ok", "ok", True)
    facts = json.loads(axllm("inspect", folder, "--json").stdout)
    assert facts["conv_frontend"]["inputs"] == {"input_features": "float32 [1, 3000, 128]"}
