"""mRoPE: each of RoPE's frequencies follows one of three rows of positions, which are time, height and width."""

import numpy as np

from axllm.backends.sim.architecture import Architecture, rope_settings
from axllm.errors import ModelError
from axllm.model.config import Config
from axllm.tensors import Array


class Qwen25VLArchitecture(Architecture):
    """Qwen2.5, with one run of frequencies for each row."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sections = _sections(config, [16, 24, 24])
        if sum(sections) != self.head_size // 2:
            raise ModelError(f"mrope_section in {config.path} must add up to {self.head_size // 2}, half a head.")
        self.mrope_axes = np.repeat(np.arange(3), sections)


class Qwen3VLArchitecture(Architecture):
    """Qwen3, with interleaved frequencies."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.mrope_axes = interleaved_axes(config, self.head_size // 2, [24, 20, 20])


def interleaved_axes(config: Config, frequencies: int, default_sections: list[int]) -> Array:
    """The frequencies take turns between the rows. Time gets those that are left over."""
    sections, axes = _sections(config, default_sections), np.zeros(frequencies, int)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def _sections(config: Config, default: list[int]) -> list[int]:
    sections = rope_settings(config).items("mrope_section", int) or default
    if len(sections) != 3 or min(sections) < 0:
        raise ModelError(f"mrope_section in {config.path} must hold three counts, not {sections}.")
    return sections
