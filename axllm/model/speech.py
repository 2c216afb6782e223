"""Speech models: which one a folder holds, and what Whisper's files say, from the vendor or from Hugging Face."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Literal

from axllm.base.errors import InputError, ModelError
from axllm.base.files import read_text
from axllm.model.builds import Build, check_file, find_builds, label_builds, list_files, refuse_other_stacks
from axllm.model.checkpoint import weight_files
from axllm.model.config import Config
from axllm.model.families import BYTE_CHARS

SpeechKind = Literal["whisper", "qwen3-asr"]

QWEN3_ASR_ENCODERS = ("conv_frontend.axmodel", "encoder.axmodel")
_CHECKPOINT_KINDS: dict[str, SpeechKind] = {"whisper": "whisper", "qwen3_asr": "qwen3-asr"}
_WHISPER_PARTS = ("_config.json", "-tokens.txt", "-encoder.axmodel", "-decoder.axmodel")  # each follows the size
_WHISPER_SIZES = "tiny|base|small|medium|large|turbo"
_ENGLISH_ONLY_VOCAB = 51864
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # GPT-2's
_LONGEST_WORD = 1024  # bytes that are merged at once, since that takes the square of their number

# By a pattern of a path in lower case.
_RECOGNITION = {
    r"sense.?voice": "SenseVoice or is built on it, and axllm does not run that. Use Whisper or Qwen3-ASR.",
    r"decoder-(main|loop)\.axmodel$": (
        "Whisper's older form, with decoder-main and decoder-loop. Get the current one: AXERA-TECH/Whisper."
    ),
}


class WhisperText:
    """Whisper's byte-level BPE. It knows no control tokens, so a user's text cannot spell one."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self._pieces)}

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens and timestamps add nothing."""
        return b"".join(self._pieces[token] for token in tokens if token < len(self._pieces)).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        import regex

        try:
            words = [word.encode() for word in regex.findall(_WORDS, text)]
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: {error.reason}.") from error
        spans = (word[start : start + _LONGEST_WORD] for word in words for start in range(0, len(word), _LONGEST_WORD))
        return [token for span in spans for token in self._merge(span)]

    def _merge(self, word: bytes) -> list[int]:
        """A token's id is also its rank: of all neighbours, those that make the lowest id are joined first."""
        never = len(self._pieces)
        parts = [bytes([byte]) for byte in word]
        while len(parts) > 1:
            ranks = [self._ids.get(left + right, never) for left, right in pairwise(parts)]
            if min(ranks) == never:
                break
            at = ranks.index(min(ranks))
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [self._ids[part] for part in parts]


@dataclass(frozen=True)
class WhisperFiles:
    """A compiled build (`encoder`, `decoder`) or a checkpoint (`weights`)."""

    name: str
    folder: Path
    config: Config  # the vendor's or Hugging Face's, as it is in the file
    bands: int  # of the mel spectrogram
    vocab: int  # the number of logits
    layers: int  # the decoder's
    width: int
    context: int  # the most tokens that the decoder holds
    sot: int  # starts a transcript
    eot: int  # ends it. The ids below it are text
    no_timestamps: int
    languages: Mapping[str, int]  # by code. Empty if it knows only English: then no language or task follows `sot`
    non_speech: tuple[int, ...]  # never written: symbols that note sounds or speakers
    text: WhisperText
    encoder: Path | None = None
    decoder: Path | None = None
    weights: tuple[Path, ...] = ()

    # The other control tokens stand in the same order in every Whisper.
    @property
    def translate(self) -> int:
        return self.no_timestamps - 5

    @property
    def transcribe(self) -> int:
        return self.no_timestamps - 4

    @property
    def sot_prev(self) -> int:
        """Starts the prompt."""
        return self.no_timestamps - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def timestamp_begin(self) -> int:
        """The token of 0.00 s. Each later id is 0.02 s more."""
        return self.no_timestamps + 1

    @property
    def compiled(self) -> list[Path]:
        return [path for path in (self.encoder, self.decoder) if path]


def speech_kind(folder: Path) -> SpeechKind | None:
    return kind_of_files(list_files(folder), Config.read(folder / "config.json"))


def kind_of_files(files: Sequence[PurePosixPath], config: Config) -> SpeechKind | None:
    """In a folder or on the hub. A compiled Qwen3-ASR's config claims a chat model, so only its files tell."""
    if builds := find_builds(files):
        return "qwen3-asr" if all(is_qwen3_asr(build, files) for build in builds) else None
    if "model_type" in config and any(file.suffix == ".safetensors" for file in files):
        return _CHECKPOINT_KINDS.get(config.value("model_type", ""))
    return "whisper" if find_whisper_builds(files) else None


def is_qwen3_asr(build: Build, files: Sequence[PurePosixPath]) -> bool:
    return build.prefix.startswith("qwen3_asr") or build.folder / QWEN3_ASR_ENCODERS[0] in files


def check_use(name: str, is_speech: bool, wants_speech: bool | None) -> None:
    """Refuse a model that is made for the other job. None takes either."""
    if is_speech and wants_speech is False:
        raise ModelError(f"{name} is a speech model. Use Transcriber, or 'axllm transcribe'.")
    if wants_speech and not is_speech:
        raise ModelError(f"{name} is not a speech model that axllm runs. Name a Whisper or a Qwen3-ASR.")


def refuse_other_models(name: str, files: Sequence[PurePosixPath], config: Config) -> None:
    """The published models that we know by their files, and do not run."""
    if builds := find_builds(files):  # judged by their own files, since a chat model may be kept beside another
        folders = {build.folder for build in builds}
        refuse_other_stacks(name, (str(file) for file in files if file.parent in folders))
        return
    if "model_type" in config:
        paths = [config.value("model_type", "")]
    elif find_whisper_builds(files):
        return
    else:
        paths = [str(file) for file in files]
    for pattern, what in _RECOGNITION.items():
        if any(re.search(pattern, path.lower()) for path in paths):
            raise ModelError(f"{name} is {what}")
    refuse_other_stacks(name, paths)


def find_whisper_builds(files: Sequence[PurePosixPath]) -> list[Build]:
    """One for each size and chip. Its prefix is the size."""
    builds = []
    for file in sorted(files):
        size = file.name.removesuffix("-decoder.axmodel")
        if size != file.name and (re.search(_WHISPER_SIZES, size) or file.with_name(f"{size}-tokens.txt") in files):
            builds.append(Build(file.parent, size, size))
    return label_builds(builds)


def whisper_parts(build: Build) -> list[PurePosixPath]:
    """The config, the tokens, the encoder and the decoder."""
    return [build.folder / f"{build.prefix}{part}" for part in _WHISPER_PARTS]


def describe_whisper_build(folder: Path, name: str, build: Build) -> WhisperFiles:
    settings, tokens, encoder, decoder = paths = [folder / file for file in whisper_parts(build)]
    for path in paths:
        check_file(path)
    config = Config.read(settings)
    codes, language_ids = _joined(config, "all_language_codes"), _joined_ids(config, "all_language_tokens")
    if len(codes) != len(language_ids):
        raise ModelError(f"{settings} has {len(codes)} language codes for {len(language_ids)} language tokens.")
    vocab, eot = config.size("n_vocab"), config.size("eot")
    multilingual = config.values.get("is_multilingual", vocab != _ENGLISH_ONLY_VOCAB)
    if multilingual and not codes:
        raise ModelError(f"{settings} lacks 'all_language_codes'.")
    whisper = WhisperFiles(
        name,
        encoder.parent,
        config,
        bands=config.size("n_mels"),
        vocab=vocab,
        layers=config.size("n_text_layer"),
        width=config.size("n_text_state"),
        context=config.size("n_text_ctx"),
        sot=config.size("sot"),
        eot=eot,
        no_timestamps=config.size("no_timestamps"),
        languages=dict(zip(codes, language_ids, strict=True)) if multilingual else {},
        non_speech=tuple(_joined_ids(config, "non_speech_tokens")),
        text=_text(tokens, _read_ranks(tokens), eot),
        encoder=encoder,
        decoder=decoder,
    )
    return _checked(
        whisper, {key: config.get(key, int) for key in ("transcribe", "translate", "sot_prev", "no_speech")}
    )


def describe_whisper_checkpoint(folder: Path, name: str) -> WhisperFiles:
    config = Config.read(folder / "config.json")
    generation = Config.read(folder / "generation_config.json").with_defaults(config.values)
    languages, tasks = generation.section("lang_to_id"), generation.section("task_to_id")
    vocab, eot = config.size("vocab_size"), config.size("eos_token_id")
    multilingual = generation.value("is_multilingual", vocab != _ENGLISH_ONLY_VOCAB)
    if multilingual and not languages:
        raise ModelError(f"{generation.path} lacks 'lang_to_id'. Copy that file from the original Whisper checkpoint.")
    whisper = WhisperFiles(
        name,
        folder,
        config,
        bands=config.size("num_mel_bins"),
        vocab=vocab,
        layers=config.size("decoder_layers"),
        width=config.size("d_model"),
        context=config.size("max_target_positions"),
        sot=config.size("decoder_start_token_id"),
        eot=eot,
        no_timestamps=generation.size("no_timestamps_token_id"),
        languages={key.strip("<|>"): languages.size(key) for key in languages.values} if multilingual else {},
        non_speech=tuple(generation.items("suppress_tokens", int)),
        text=_checkpoint_text(folder, eot),
        weights=tuple(weight_files(folder)),
    )
    return _checked(whisper, {key: tasks.get(key, int) for key in ("transcribe", "translate")})


def _checked(whisper: WhisperFiles, declared: Mapping[str, int | None]) -> WhisperFiles:
    for key, token in declared.items():
        if token not in (None, getattr(whisper, key)):
            raise ModelError(f"In {whisper.folder}, the token '{key}' is {token}, which is not its place in Whisper.")
    tokens = [whisper.sot, whisper.eot, whisper.timestamp_begin, *whisper.languages.values(), *whisper.non_speech]
    if not all(0 <= token < whisper.vocab for token in tokens):
        raise ModelError(f"The config in {whisper.folder} names tokens beyond its vocabulary of {whisper.vocab}.")
    return whisper


def _joined(config: Config, key: str) -> list[str]:
    """The vendor writes a list as one string with commas."""
    return config.value(key, "").replace(",", " ").split()


def _joined_ids(config: Config, key: str) -> list[int]:
    items = _joined(config, key)
    if not all(item.isdecimal() for item in items):
        raise ModelError(f"'{key}' in {config.path} must be numbers with commas between them.")
    return [int(item) for item in items]


def _read_ranks(path: Path) -> dict[int, bytes]:
    """On each line a token in base64, and its id."""
    rows = (line.split() for line in read_text(path, ModelError).splitlines() if line.strip())
    try:
        return {int(token): base64.b64decode(piece) for piece, token in rows}
    except ValueError as error:
        raise ModelError(f"{path} is truncated or damaged. Download it again.") from error


def _checkpoint_text(folder: Path, eot: int) -> WhisperText:
    vocab = Config.read(folder / "vocab.json")
    vocab = vocab or Config.read(folder / "tokenizer.json").section("model").section("vocab")
    if not vocab:
        raise ModelError(f"{folder} has neither vocab.json nor tokenizer.json. Download the whole checkpoint.")
    to_bytes = {ord(char): byte for byte, char in enumerate(BYTE_CHARS)}
    pieces = {vocab.need(key, int): key.translate(to_bytes).encode("latin-1", "replace") for key in vocab.values}
    return _text(vocab.path, pieces, eot)


def _text(path: Path, pieces: Mapping[int, bytes], eot: int) -> WhisperText:
    found = [pieces[token] for token in range(eot) if token in pieces]
    if len(found) < eot or len({piece for piece in found if len(piece) == 1}) < 256:
        raise ModelError(f"{path} lacks some of this model's {eot} text tokens. Download it again.")
    return WhisperText(found)
