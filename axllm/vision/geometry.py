"""What an encoder's own tensors say: the size of its pictures, the form of its input, and the rows it gives."""

import math
from dataclasses import dataclass

import numpy as np

from axllm.base.errors import ModelError
from axllm.base.tensors import Array
from axllm.model.axmodel import Tensor, Tensors
from axllm.vision.families import VisionFamily

_MERGE = 2  # Qwen makes one token of 2 x 2 patches


@dataclass(frozen=True)
class Geometry:
    family: VisionFamily
    input: Tensor
    width: int
    height: int
    tokens: int  # from one call
    patch: int = 0  # the side of Qwen's patches

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of Qwen's tokens."""
        return self.height // (_MERGE * self.patch), self.width // (_MERGE * self.patch)

    def encoder_input(self, frames: Array) -> Array:
        """From (1 or 2, height, width, 3) uint8."""
        if self.patch:
            return self._patches(frames)
        if self.input.shape[1] != 3:
            return np.ascontiguousarray(frames)
        mean, std = np.array(self.family.mean, np.float32), np.array(self.family.std, np.float32)
        normalised = (frames.astype(np.float32) / 255 - mean) / std
        return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))

    def _patches(self, frames: Array) -> Array:
        """Token by token, each of its patches as (frame, y, x, colour). A still fills both frames."""
        (rows, columns), patch = self.grid, self.patch
        both = np.broadcast_to(frames, (2, self.height, self.width, 3))
        split = both.reshape(2, rows, _MERGE, patch, columns, _MERGE, patch, 3)
        return split.transpose(1, 4, 2, 5, 0, 3, 6, 7).reshape(self.input.shape)


def read_geometry(family: VisionFamily, tensors: Tensors, stated_size: tuple[int, int] | None) -> Geometry:
    """`stated_size` is the config's width and height. Only Qwen needs it, whose input shows just the area."""
    if len(tensors.inputs[0].shape) != 4 or tensors.inputs[0].shape[0] != 1:
        raise _unknown_input(family, tensors)
    pixels = tensors.inputs[0]
    tokens = _count_tokens(tensors.outputs)
    is_bytes = pixels.dtype == np.uint8
    if family.takes_patches:
        _, patches, pair_area, colours = pixels.shape
        patch = math.isqrt(pair_area // 2)
        if not is_bytes or (patches, pair_area, colours) != (_MERGE**2 * tokens, 2 * patch**2, 3):
            raise _unknown_input(family, tensors)
        return Geometry(family, pixels, *_size_of_grid(tokens, _MERGE * patch, stated_size), tokens, patch)
    if pixels.shape[1] == 3 and not is_bytes:
        height, width = pixels.shape[2:]
    elif pixels.shape[3] == 3 and is_bytes:
        height, width = pixels.shape[1:3]
    else:
        raise _unknown_input(family, tensors)
    return Geometry(family, pixels, width, height, tokens)


def _count_tokens(outputs: list[Tensor]) -> int:
    counts = {math.prod(output.shape[:-1]) for output in outputs}
    if len(counts) != 1:
        raise ModelError(f"The image encoder's outputs must all have as many rows, but they are {_listed(outputs)}.")
    return counts.pop()


def _size_of_grid(tokens: int, token_side: int, stated_size: tuple[int, int] | None) -> tuple[int, int]:
    width, height = stated_size or (0, 0)
    if width * height == tokens * token_side**2 and width % token_side == height % token_side == 0:
        return width, height
    side = math.isqrt(tokens)
    if side**2 != tokens:
        raise ModelError(
            f"The image encoder takes {tokens * token_side**2} pixels, which is no square. "
            "Give its size as vision_width and vision_height in config.json."
        )
    return side * token_side, side * token_side


def _unknown_input(family: VisionFamily, tensors: Tensors) -> ModelError:
    expected = "uint8 (1, height, width, 3) or float (1, 3, height, width)"
    if family.takes_patches:
        expected = "uint8 (1, patches, pixels in a patch of two frames, 3), with four patches for each output row"
    return ModelError(f"The image encoder takes {_listed(tensors.inputs)}. For {family.name} it must take {expected}.")


def _listed(tensors: list[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype} {tensor.shape}" for tensor in tensors) or "nothing"
