"""Facts about each model family that its files do not hold. Each family is one row of `FAMILIES`.

docs/architecture.md says when a family needs more than its row.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar


def _byte_alphabet() -> list[str]:
    """Byte-level BPE spells each byte as a printable character."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


BYTE_CHARS = _byte_alphabet()


@dataclass(frozen=True)
class ByteLevel:
    """Text is cut into words, and each byte is spelled as one character."""

    space: ClassVar[str] = "Ġ"
    splits: tuple[str, ...]  # regular expressions, applied one after another
    nfc: bool = False
    whole_words: bool = False  # a word that is a token stays whole, even if no merges lead to it


@dataclass(frozen=True)
class SentencePiece:
    """Text stays in one piece, and a character without a token is spelled in byte tokens."""

    space: ClassVar[str] = "▁"
    adds_space: bool  # in front of the text


@dataclass(frozen=True)
class Family:
    name: str
    aliases: tuple[str, ...]  # the vendor's tokenizer_type values and file prefixes, as `find_family` spells them
    hub_id: str  # a checkpoint that has this tokenizer
    rules: ByteLevel | SentencePiece
    chat_format: str  # the built-in template: a key of CHAT_FORMATS
    stop_tokens: tuple[str, ...]  # the first ends a turn, so every vocabulary of the family has it
    # Ids that tell this vocabulary from all others, where no config names the family. None means absent.
    signature: Mapping[str, int | None] = field(default_factory=dict)
    bos_token: str = ""  # starts every text, even if the tokenizer's file does not say so
    embedding_end: str = ""  # the vendor appends it to every text that an embedding build reads
    control_tokens: tuple[str, ...] = ()  # those that a SentencePiece file does not mark
    tiktoken_added: tuple[str, ...] = ()  # the tokens that follow the last rank of a .tiktoken file
    omitted_tokens: tuple[str, ...] = ()  # control tokens that follow those, and that the vendor's text file lacks
    thinks_above_layers: int = 0  # where the size decides, only models with more layers think by default
    # The vendor's text file is known to give the true tokenizer. Otherwise Hugging Face's files are preferred.
    text_file_verified: bool = False
    marker: str = ""  # any name that holds this is the family's, whatever the model's other names say
    # A family with sliding windows has these. They stand in for a config, by the number of layers.
    published_sizes: Mapping[int, Mapping[str, int]] = field(default_factory=dict)
    config_defaults: Mapping[str, int] = field(default_factory=dict)  # the same, for every size
    norm_offset: int = 0  # added to the stored weights of its norms
    per_layer_inputs: bool = False  # the host scales the embeddings, and gives each layer one of its own
    soft_cap: float | None = None  # of the logits of a build whose config does not say


_QWEN_RULES = ByteLevel(
    splits=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    nfc=True,
)
_QWEN3_5_RULES = ByteLevel(  # combining marks count with the letters
    splits=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    nfc=True,
)
_MINICPM5_RULES = ByteLevel(
    splits=(
        r"\p{N}{1,3}",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
_SMOLLM2_RULES = ByteLevel(
    splits=(r"\p{N}", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
)
_SMOLLM3_RULES = ByteLevel(  # Llama 3's
    splits=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    whole_words=True,
)
_HUNYUAN_RULES = ByteLevel(
    splits=(
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
_QWEN2_ADDED = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>"),
    *("<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|vision_pad|>", "<|image_pad|>", "<|video_pad|>", "<tool_call>", "</tool_call>"),
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)
_QWEN3_ADDED = (*_QWEN2_ADDED, "<tool_response>", "</tool_response>", "<think>", "</think>")

FAMILIES = (
    Family(
        "Qwen2.5",
        aliases=("qwen", "qwen2", "qwen25", "qwen2vl", "qwen25vl"),
        hub_id="Qwen/Qwen2.5-0.5B-Instruct",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
        signature={"<|im_start|>": 151644, "<think>": None},
        tiktoken_added=_QWEN2_ADDED,
        text_file_verified=True,
    ),
    Family(
        "Qwen3",
        aliases=("qwen3", "qwen3vl"),
        hub_id="Qwen/Qwen3-0.6B",
        rules=_QWEN_RULES,
        chat_format="chatml_thinking",
        stop_tokens=_QWEN_STOPS,
        signature={"<|im_start|>": 151644, "<think>": 151667},
        embedding_end="<|endoftext|>",
        tiktoken_added=_QWEN3_ADDED,
        text_file_verified=True,
    ),
    Family(
        "Qwen3-ASR",
        aliases=("qwen3asr",),
        hub_id="Qwen/Qwen3-ASR-0.6B",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
        tiktoken_added=_QWEN3_ADDED,
        omitted_tokens=(
            *("<|audio_start|>", "<|audio_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"),
            *("<tts_text_bos_single>", "<non_speech>", "<|audio_pad|>"),
            *(f"<blank{number}>" for number in range(1, 28)),
            "<asr_text>",
        ),
        text_file_verified=True,
    ),
    Family(
        "Qwen3.5",
        aliases=("qwen35", "qwen35vl", "qwen35text"),
        hub_id="Qwen/Qwen3.5-0.8B",
        rules=_QWEN3_5_RULES,
        chat_format="qwen3_5",
        stop_tokens=_QWEN_STOPS,
        signature={"<|im_start|>": 248045},
        thinks_above_layers=24,  # 0.8B and 2B have 24, and 4B has 32
        norm_offset=1,
    ),
    Family(
        "MiniCPM-V 4.6",
        aliases=("minicpmv46", "minicpmv46vl"),
        hub_id="openbmb/MiniCPM-V-4.6",
        rules=_QWEN3_5_RULES,
        chat_format="qwen3_5",
        stop_tokens=_QWEN_STOPS,
    ),
    Family(
        "InternVL2.5",  # 1B and 4B. The other sizes have InternLM's vocabulary.
        aliases=("internvl25",),
        hub_id="OpenGVLab/InternVL2_5-1B",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
    ),
    Family(
        "InternVL3",
        aliases=("internvl3",),
        hub_id="OpenGVLab/InternVL3-1B",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
    ),
    Family(
        "InternVL3.5",
        aliases=("internvl35",),
        hub_id="OpenGVLab/InternVL3_5-1B",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
    ),
    Family(
        "FastVLM",
        aliases=("fastvlm", "llavaqwen2"),
        hub_id="apple/FastVLM-0.5B",
        rules=_QWEN_RULES,
        chat_format="chatml",
        stop_tokens=_QWEN_STOPS,
    ),
    Family(
        "PaddleOCR-VL",
        aliases=("paddleocrvl",),
        hub_id="PaddlePaddle/PaddleOCR-VL",
        rules=SentencePiece(adds_space=False),
        chat_format="paddleocr",
        stop_tokens=("</s>",),
        signature={"<|IMAGE_START|>": 101305},
        control_tokens=(  # its other added tokens are text: digits, places and the cells of tables
            *("<unk>", "<s>", "<|begin_of_sentence|>", "<|end_of_sentence|>"),
            *("<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"),
        ),
    ),
    Family(
        "SmolLM2",
        aliases=("smollm2",),
        hub_id="HuggingFaceTB/SmolLM2-360M-Instruct",
        rules=_SMOLLM2_RULES,
        chat_format="chatml",
        stop_tokens=("<|im_end|>",),
        signature={"<|im_start|>": 1, "<repo_name>": 3, "<end_of_utterance>": None},  # the last is SmolVLM's
        text_file_verified=True,
    ),
    Family(
        "SmolLM3",
        aliases=("smollm3",),
        hub_id="HuggingFaceTB/SmolLM3-3B",
        rules=_SMOLLM3_RULES,
        chat_format="smollm3",
        stop_tokens=("<|im_end|>",),
        signature={"<|im_start|>": 128011, "<think>": 128002},
    ),
    Family(
        "SmolVLM",
        aliases=("smolvlm", "smolvlm2", "idefics3"),
        hub_id="HuggingFaceTB/SmolVLM-256M-Instruct",
        rules=_SMOLLM2_RULES,
        chat_format="smolvlm",
        stop_tokens=("<end_of_utterance>",),
        signature={"<|im_start|>": 1, "<end_of_utterance>": 49279},
    ),
    Family(
        "MiniCPM4",
        aliases=("minicpm4", "minicpm4vl"),
        hub_id="openbmb/MiniCPM4-0.5B",
        rules=SentencePiece(adds_space=True),
        chat_format="chatml",
        stop_tokens=("<|im_end|>",),
    ),
    Family(
        "MiniCPM-V 4",
        aliases=("minicpmv4",),
        hub_id="openbmb/MiniCPM-V-4",
        rules=SentencePiece(adds_space=True),
        chat_format="chatml",
        stop_tokens=("<|im_end|>", "</s>"),
        bos_token="<s>",
        control_tokens=("<unk>", "<|im_start|>", "<image>", "</image>", "<slice>", "</slice>"),
    ),
    Family(
        "MiniCPM5",
        aliases=("minicpm5",),
        hub_id="openbmb/MiniCPM5-1B",
        rules=_MINICPM5_RULES,
        chat_format="minicpm5",
        stop_tokens=("<|im_end|>", "</s>"),
        signature={"<|im_start|>": 130072},
    ),
    Family(
        "Gemma 3",
        aliases=("gemma3", "gemma3vl", "gemma3text"),
        hub_id="google/gemma-3-270m-it",
        rules=SentencePiece(adds_space=False),
        chat_format="gemma3",
        stop_tokens=("<end_of_turn>", "<eos>"),
        signature={"<start_of_turn>": 105},
        bos_token="<bos>",
        control_tokens=("<start_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        published_sizes={
            **{layers: {"sliding_window": 512} for layers in (18, 26)},  # 270M, 1B
            **{layers: {"sliding_window": 1024} for layers in (34, 48, 62)},  # 4B, 12B, 27B
        },
        config_defaults={"_sliding_window_pattern": 6},
        norm_offset=1,
    ),
    Family(
        "Gemma 4",
        aliases=("gemma4", "gemma4vl", "gemma4text"),
        hub_id="google/gemma-4-E2B-it",
        rules=SentencePiece(adds_space=False),
        chat_format="gemma4",
        stop_tokens=("<turn|>", "<eos>", "<|tool_response>"),  # with the last, it waits for a tool's result
        signature={"<|turn>": 105},
        bos_token="<bos>",
        marker="gemma4",
        published_sizes={
            35: {"sliding_window": 512, "sliding_window_pattern": 5, "num_kv_shared_layers": 20},
            42: {"sliding_window": 512, "sliding_window_pattern": 6, "num_kv_shared_layers": 18},
        },
        per_layer_inputs=True,
        soft_cap=30.0,
    ),
    Family(
        "HunYuan",
        aliases=("hunyuan", "hunyuanv1dense"),
        hub_id="tencent/HY-MT1.5-1.8B",
        rules=_HUNYUAN_RULES,
        chat_format="hunyuan",
        stop_tokens=("<｜hy_place▁holder▁no▁2｜>",),
        signature={"<｜hy_User｜>": 120006},
    ),
)


def find_family(*names: str) -> Family | None:
    """The family of the first name that has one. Case and punctuation do not count: 'Qwen2_5' is 'qwen25'."""
    aliases = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    marked = [family for family in FAMILIES if family.marker and family.marker in " ".join(names).lower()]
    named = [family for alias in aliases for family in FAMILIES if alias in family.aliases]
    return next(iter(marked + named), None)


def recognise_family(token_id: Callable[[str], int | None]) -> Family | None:
    """The family whose signature a vocabulary has."""
    for family in FAMILIES:
        if family.signature and all(token_id(token) == number for token, number in family.signature.items()):
            return family
    return None


def tokenizer_advice(family: Family | None) -> str:
    """What to do about a tokenizer that is missing or cannot be used."""
    if family:
        return f"For a {family.name} model, pass --tokenizer {family.hub_id}, or the original checkpoint's folder."
    return "Point --tokenizer at the original checkpoint's folder or hub id."
