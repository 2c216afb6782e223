"""The JSON files beside a model: typed access, then what they say of sampling, the layers and the host's steps."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from axllm.base.errors import ModelError
from axllm.base.files import read_json, read_text
from axllm.model.families import Family

T = TypeVar("T")
P = TypeVar("P", bound=PurePath)

QWEN3_ASR = "qwen3_asr"  # its model_type


class Config:
    """One JSON object whose values are checked as they are read. A missing or blank file is empty."""

    def __init__(self, values: Any = None, path: Path = Path("config.json")) -> None:
        if values is not None and not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object.")
        self.values: dict[str, Any] = values or {}
        self.path = path

    @classmethod
    def read(cls, path: Path) -> "Config":
        if not path.is_file() or not read_text(path, ModelError).strip():
            return cls(None, path)
        return cls(read_json(path, ModelError), path)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, value_type: type[T]) -> T | None:
        return self._checked(key, self.values[key], value_type) if key in self else None

    def value(self, key: str, default: T) -> T:
        found = self.get(key, type(default))
        return default if found is None else found

    def need(self, key: str, value_type: type[T]) -> T:
        if key not in self:
            raise ModelError(f"{self.path} lacks '{key}'.")
        return self._checked(key, self.values[key], value_type)

    def size(self, key: str, default: int | None = None) -> int:
        number = self.need(key, int) if default is None else self.value(key, default)
        if not 0 < number < 1 << 24:
            raise ModelError(f"'{key}' in {self.path} cannot be {number}.")
        return number

    def items(self, key: str, value_type: type[T]) -> list[T]:
        """A list of `value_type`; a lone value counts as a list of one."""
        found = self.values[key] if key in self else []
        return [self._checked(key, item, value_type) for item in (found if isinstance(found, list) else [found])]

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict), self.path)

    def with_defaults(self, *defaults: Mapping[str, Any]) -> "Config":
        """A key that is absent or null comes from the first of `defaults` that has it."""
        values: dict[str, Any] = {}
        for source in reversed((self.values, *defaults)):
            values |= {key: value for key, value in source.items() if value is not None}
        return Config(values, self.path)

    def file(self, key: str) -> Path | None:
        """A path, given relative to this file."""
        name = self.get(key, str)
        if name and ("\0" in name or len(name) > 255 or not name.isprintable()):
            raise ModelError(f"'{key}' in {self.path} is not a file name.")
        return self.path.parent / name.replace("\\", "/") if name else None

    def numbered(self, key: str, count: int) -> list[Path]:
        """The files that a printf-style template names, one per layer."""
        match = re.fullmatch(r"(.*)(%\d?\d?d)(.*)", str(self.file(key)))
        if not match:
            raise ModelError(f"'{key}' in {self.path} must hold %d for the layer's number.")
        return [Path(match[1] + match[2] % layer + match[3]) for layer in range(count)]

    def _checked(self, key: str, value: Any, value_type: type[T]) -> T:
        if value_type is float and type(value) is int and abs(value) < 1 << 63:
            value = float(value)
        if type(value) is not value_type or (isinstance(value, float) and not math.isfinite(value)):
            raise ModelError(f"'{key}' in {self.path} must be of type {value_type.__name__}, not {value!r:.40}.")
        return value


def vendor_config(folder: Path) -> Config:
    """The vendor's settings for this folder. Empty if it has none."""
    config = Config.read(folder / "config.json")
    if any(key in config for key in ("template_filename_axmodel", "axmodel_num", "tokenizer_type", "is_embedding")):
        return config
    package = Config.read(folder.parent / "models" / f"mode_{folder.name}.json")  # M5Stack's
    settings = package.section("mode_param")
    # Its paths are relative to the model's folder, and its tokenizer_type does not name a family.
    values = {key: value for key, value in settings.values.items() if key != "tokenizer_type"}
    return Config(values, folder / package.path.name)


def stop_ids(*configs: Config) -> set[int]:
    return {token for config in configs for token in config.items("eos_token_id", int)}


def thinker_config(config: Config) -> Config:
    """Qwen's own Qwen3-ASR checkpoints nest everything one level deeper than those of transformers."""
    return (config.section("thinker_config") or config) if config.values.get("model_type") == QWEN3_ASR else config


def text_config(config: Config) -> Config:
    """The language model's part of a Hugging Face config, which a vision or speech model nests."""
    config = thinker_config(config)
    return config.section("text_config") or config.section("llm_config") or config


def sampling_from_generation_config(config: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {"temperature": 0.0}
    if config.get("do_sample", bool):
        defaults = {"temperature": config.value("temperature", 1.0)}
    types = {"top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}
    return defaults | {key: config.get(key, value_type) for key, value_type in types.items() if key in config}


def sampling_from_post_config(config: Config) -> dict[str, Any]:
    """The vendor's sampler settings, as our options."""
    defaults: dict[str, Any] = {}
    if config.get("enable_top_p_sampling", bool):  # with both on, the vendor uses top-p alone
        defaults["top_p"] = config.value("top_p", 1.0)
    elif config.get("enable_top_k_sampling", bool):
        defaults["top_k"] = config.value("top_k", 1)
    if config.get("enable_temperature", bool):
        defaults["temperature"] = config.value("temperature", 1.0)
    else:
        defaults["temperature"] = 1.0 if defaults else 0.0
    if config.get("enable_repetition_penalty", bool):
        defaults["repetition_penalty"] = math.sqrt(max(config.value("repetition_penalty", 1.0), 0))
        defaults["penalty_window"] = config.value("penalty_window", 20)
    for key in ("frequency_penalty", "presence_penalty"):  # these apply even without an enable_ key
        if config.get(key, float):
            defaults[key] = config.get(key, float)
    return defaults


def thinking_default(vendor: Config) -> bool | None:
    if "enable_thinking" in vendor:
        return vendor.get("enable_thinking", bool)
    mode = str(vendor.values.get("thinking_mode")).lower().replace("_", "").replace("-", "")
    if mode in ("think", "thinking", "on", "true", "enabled"):
        return True
    return False if mode in ("nothink", "nothinking", "off", "false", "disabled") else None


def refuse_unsupported(config: Config, prefix: str = "") -> None:
    """Refuse the architectures that would load, but give wrong results."""
    names = " ".join(str(config.values.get(key, "")) for key in ("model_type", "tokenizer_type", "vlm_type"))
    names = f"{prefix} {names}".lower()
    is_4_6 = "minicpmv46" in names.replace("_", "")  # its config has no version
    is_2_0 = "minicpmv" in names and not is_4_6 and str(config.values.get("version", 2.0)) in ("2", "2.0")
    if is_2_0 or "minicpmv" in prefix.lower():
        raise ModelError("MiniCPM-V 2.0 is not supported. Run this model with the vendor's C++ program.")


class LayerKind(NamedTuple):
    window: int = 0  # 0 is full attention. No tensor shape reveals it.
    recurrent: bool = False  # linear attention: it has a state of fixed size instead of cache rows
    kv_source: int | None = None  # the earlier layer whose K and V it reads


def layer_kinds(configs: list[Config], layers: int, family: Family | None) -> list[LayerKind]:
    """Each key is taken from the first config that has it, at its top or nested, and else from the family's row."""
    parts = [part for config in configs for part in (config, text_config(config))]
    path = next((part for part in parts if "layer_types" in part or "sliding_window" in part), parts[0]).path
    config = Config(None, path).with_defaults(*(part.values for part in parts))
    if family and family.published_sizes:
        config = config.with_defaults(family.published_sizes.get(layers, {}), family.config_defaults)
        if "sliding_window" not in config:
            raise ModelError(
                f"{family.name} needs 'sliding_window' from its config, and none was found. "
                "Point --tokenizer at the original checkpoint's folder."
            )
    kinds = [LayerKind(*kind) for kind in zip(_windows(config, layers), _recurrent(config, layers), strict=True)]
    return _with_sources(kinds, config)


def _layer_types(config: Config, layers: int) -> list[str]:
    names = config.items("layer_types", str)
    if names and len(names) != layers:
        raise ModelError(f"{config.path} lists {len(names)} layer_types for {layers} layers.")
    return names


def _windows(config: Config, layers: int) -> list[int]:
    window = config.value("sliding_window", 0)
    if window <= 0 or config.get("use_sliding_window", bool) is False:
        return [0] * layers
    if names := _layer_types(config, layers):
        return [window if name == "sliding_attention" else 0 for name in names]
    for key in ("sliding_window_pattern", "_sliding_window_pattern"):
        if key in config:  # every Nth layer has full attention
            return [window if (layer + 1) % config.size(key) else 0 for layer in range(layers)]
    first = config.value("max_window_layers", 0)
    return [window if layer >= first else 0 for layer in range(layers)]


def _recurrent(config: Config, layers: int) -> list[bool]:
    if "linear_attention" in config.items("layer_types", str):
        return [name == "linear_attention" for name in _layer_types(config, layers)]
    every = 1 if "layer_types" in config else max(config.value("full_attention_interval", 1), 1)
    return [(layer + 1) % every != 0 for layer in range(layers)]


def _with_sources(kinds: list[LayerKind], config: Config) -> list[LayerKind]:
    """The last layers may read the K and V of the last earlier layer of their own kind."""
    shared = config.value("num_kv_shared_layers", 0)
    if shared <= 0:
        return kinds
    own, readers = kinds[:-shared], kinds[-shared:]
    sources = {kind: layer for layer, kind in enumerate(own) if not kind.recurrent}
    if any(kind not in sources for kind in readers):
        raise ModelError(f"'num_kv_shared_layers' in {config.path} is {shared}, which leaves a layer without a source.")
    return own + [kind._replace(kv_source=sources[kind]) for kind in readers]


TABLE, PROJECTION, NORM = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
# Each per-layer weight, and the key that names its file in the vendor's config.
PER_LAYER_KEYS = {
    TABLE: "filename_tokens_embed_per_layer",
    PROJECTION: "filename_per_layer_model_projection",
    NORM: "filename_per_layer_projection_norm",
}


@dataclass(frozen=True)
class HostSteps:
    """What a model leaves to the host, before its first layer and after its post model."""

    scales_embeddings: bool = False  # by the root of their width
    soft_cap: float | None = None
    per_layer_files: dict[str, Path] = field(default_factory=dict)  # a compiled build's, by weight
    eps: float = 1e-6
    pad_id: int = 0


def host_steps(config: Config, vendor: Config, family: Family | None, places: Sequence[Path] = ()) -> HostSteps:
    """`config` is Hugging Face's and may be empty. `places` are a build's folders."""
    soft_cap = config.get("final_logit_softcapping", float)
    if soft_cap is not None and soft_cap <= 0:
        raise ModelError(f"'final_logit_softcapping' in {config.path} must be positive.")
    if not (family and family.per_layer_inputs):
        return HostSteps(soft_cap=soft_cap)
    if places and "final_logit_softcapping" not in config.values:
        soft_cap = family.soft_cap
    nearby = [path for place in places for path in sorted(place.iterdir())]
    files = {}
    for weight, key in PER_LAYER_KEYS.items():
        candidates = [vendor.file(key), *per_layer_candidates(nearby, weight)]
        if found := next((path for path in candidates if path and path.is_file()), None):
            files[weight] = found
    return HostSteps(
        scales_embeddings=True,
        soft_cap=soft_cap,
        per_layer_files=files,
        eps=vendor.value("rms_norm_eps", config.value("rms_norm_eps", 1e-6)),
        pad_id=vendor.value("pad_token_id", config.value("pad_token_id", 0)),
    )


def per_layer_candidates(files: Iterable[P], weight: str) -> list[P]:
    """The files that by their names hold this per-layer weight."""
    return [file for file in files if re.fullmatch(rf"(.*\.)?{weight}\.weight\.(.*\.)?(npy|bin)", file.name)]
