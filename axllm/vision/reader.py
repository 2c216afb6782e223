"""Put a chat's pictures into its prompt. All but the encoder's own run happens in the caller's thread.

            text   a 2 x 2 picture   text
time        0 1    2 2 2 2           4 5
row         0 1    2 2 3 3           4 5
column      0 1    2 3 2 3           4 5
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import count

import numpy as np
import xxhash

from axllm.base.errors import ContextOverflowError, InputError, ModelError
from axllm.base.messages import Clip
from axllm.base.pictures import Picture
from axllm.base.tensors import BF16, Array
from axllm.device.encoder import Encoder
from axllm.device.layout import Layout
from axllm.device.stack import Stack
from axllm.model.description import Model
from axllm.runtime.backends import open_encoder
from axllm.runtime.slot import Prompt, Span, salt_digest, span_keys
from axllm.tokenizer.tokenizer import Tokenizer
from axllm.vision.families import FAMILIES, Geometry, Pieces, Tile, Tiler, Video, VisionFamily, read_geometry

_CACHE_BYTES = 32 << 20  # 14 pictures of Qwen3-VL-2B, which is about what its context holds


class EncoderOutputs:
    """The cache serves a picture that comes again after other text, where no prefix can."""

    def __init__(self, encoder: Encoder, geometry: Geometry) -> None:
        self._encoder, self._geometry = encoder, geometry
        self._recent: OrderedDict[bytes, Array] = OrderedDict()  # by salt and a tile's content, oldest first
        self._lock = threading.Lock()

    def prepare(self, tile: Tile, salt: str | None) -> Callable[[], Array]:
        """Decode now, in the caller's thread. The function gives (outputs, tokens, H), in the scheduler's."""
        content = salt_digest(salt) + tile.content
        if (known := self._find(content)) is not None:
            return lambda: known
        frames = tile.frames()
        return cache(lambda: self._encode(content, frames))

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def _encode(self, content: bytes, frames: Array) -> Array:
        if (known := self._find(content)) is not None:  # an earlier request had it too
            return known
        outputs = self._encoder.run(self._geometry.encoder_input(frames))
        rows = np.stack([output.reshape(self._geometry.tokens, -1).astype(BF16) for output in outputs])
        with self._lock:
            self._recent[content] = rows
            while len(self._recent) * rows.nbytes > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return rows

    def _find(self, content: bytes) -> Array | None:
        with self._lock:
            if content in self._recent:
                self._recent.move_to_end(content)
            return self._recent.get(content)


def mrope_positions(length: int, tiles: Mapping[int, Tile], grid: tuple[int, int]) -> Array:
    """(3, length). `tiles` go by their first token, in order. Tiles with no text between them are one video."""
    cells = np.indices((1, *grid)).reshape(3, -1)
    positions = np.zeros((3, length), np.int64)
    done = next_position = origin = 0
    for start, tile in tiles.items():
        if start > done:
            positions[:, done:start] = next_position + np.arange(start - done)
            origin = next_position + start - done
        done = start + cells.shape[1]
        positions[:, start:done] = origin + cells
        positions[0, start:done] += tile.time
        next_position = int(positions[:, start:done].max()) + 1
    positions[:, done:] = next_position + np.arange(length - done)
    return positions


Part = Picture | Clip

_POSITIONS_PER_SECOND = 2  # as in the published Qwen2.5-VL checkpoints


def family_of(model: Model) -> VisionFamily | None:
    return next((family for family in FAMILIES if model.vision and family.name == model.vision.family), None)


class PictureReader:
    """It looks at the encoder only when the first picture comes, so a faulty one leaves text working."""

    def __init__(self, model: Model, tokenizer: Tokenizer, stack: Stack) -> None:
        family = family_of(model)
        assert model.vision and family
        self._files, self._family, self._tokenizer = model.vision, family, tokenizer
        self._open_encoder, self._layout = partial(open_encoder, model, stack), stack.layout
        # What a template that takes only text is given in place of each kind of part, and between parts.
        self.marks = {
            "image": family.image_marks[0] + family.after_mark,
            "video": family.video_mark + family.after_mark,
            "between": family.between_parts,
        }

    def expand(self, text: str, parts: Sequence[Part]) -> tuple[str, list[Tile]]:
        """Replace the template's marks by the family's wording, with a single placeholder for each tile."""
        family = self._family
        kind_of = dict.fromkeys(family.image_marks, "image") | {family.video_mark: "video"}
        before, *rest = re.split(f"({'|'.join(map(re.escape, kind_of))})", text)
        marks, texts_after = rest[::2], rest[1::2]
        if [kind_of[mark] for mark in marks] != ["video" if isinstance(part, Clip) else "image" for part in parts]:
            raise InputError(
                f"The messages have {len(parts)} images and videos, but the model's chat template shows {len(marks)}. "
                "Put them in user messages, or point --tokenizer at this model's original checkpoint."
            )
        expanded, tiles = [before], []
        numbers = {"image": count(), "video": count()}
        for part, mark, text_after in zip(parts, marks, texts_after, strict=True):
            pieces = [family.label.format(next(numbers[kind_of[mark]])), *self._pieces(part)]
            placeholder = family.video_token if isinstance(part, Clip) else family.image_token
            tiles += [piece for piece in pieces if isinstance(piece, Tile)]
            expanded += [placeholder if isinstance(piece, Tile) else piece for piece in pieces]
            expanded.append(text_after)
        return "".join(expanded), tiles

    def place(self, ids: list[int], tiles: Sequence[Tile]) -> tuple[list[int], dict[int, Tile]]:
        """Repeat each placeholder for all of its tile's rows. Also gives the tiles by their first token."""
        placeholders = {self._tokenizer.controls.get(x) for x in (self._family.image_token, self._family.video_token)}
        if sum(token in placeholders for token in ids) != len(tiles):
            raise ModelError(
                f"The tokenizer does not read {self._family.image_token} as one token, as {self._family.name}'s does. "
                "Point --tokenizer at this model's original checkpoint."
            )
        placed, repeated, remaining = {}, list[int](), iter(tiles)
        for token in ids:
            if token in placeholders:
                placed[len(repeated)] = next(remaining)
                repeated += [token] * self._geometry.tokens
            else:
                repeated.append(token)
        return repeated, placed

    def check_fits(self, length: int, tiles: Mapping[int, Tile], pictures: int) -> None:
        """A decode step takes one position, so rows that have three must all go through prefill."""
        layout, tokens = self._layout, self._geometry.tokens
        taken = f"{'1 picture takes' if pictures == 1 else f'{pictures} pictures take'} {len(tiles) * tokens} tokens"
        if self._family.mrope and (end := self.end_of(tiles)) > layout.prefill_limit:
            problem = (
                f"{taken} and the last ends at token {end}, "
                f"but this build's prefill groups read pictures only within the first {layout.prefill_limit}."
            )
            advice = "Send fewer pictures or less text before them, or use a build with a larger prefill limit."
            raise ContextOverflowError(end, layout.prefill_limit, problem=problem, advice=advice)
        if length > layout.limit:
            problem = f"{taken} and the whole prompt {length}, but the context holds {layout.limit}."
            advice = "Send fewer pictures or less text, or use a build with a larger context."
            raise ContextOverflowError(length, layout.limit, problem=problem, advice=advice)

    def prompt(self, ids: list[int], tiles: Mapping[int, Tile], salt: str | None) -> Prompt:
        """This decodes the pictures that the encoder has not seen lately."""
        keys, spans, tokens = np.array(ids, np.int64), [], self._geometry.tokens
        for start, tile in tiles.items():
            digest = xxhash.xxh3_128_digest(self._identity + f" at {tile.time} ".encode() + tile.content)
            keys[start : start + tokens] = span_keys(digest, tokens)
            spans.append(
                Span(start, start + tokens, self._outputs.prepare(tile, salt), needs_prefill=self._family.mrope)
            )
        positions = mrope_positions(len(ids), tiles, self._geometry.grid) if self._family.mrope else None
        return Prompt(ids, keys, tuple(spans), positions=positions)

    @property
    def reach(self) -> int:
        """The part of the context that pictures must lie within."""
        return self._layout.prefill_limit if self._family.mrope else self._layout.limit

    def forget(self) -> None:
        self._outputs.forget()

    def size_of(self, part: Part) -> int:
        """Its tokens, without the few around each tile."""
        return sum(isinstance(piece, Tile) for piece in self._pieces(part)) * self._geometry.tokens

    def end_of(self, tiles: Mapping[int, Tile]) -> int:
        return max(tiles) + self._geometry.tokens

    def _pieces(self, part: Part) -> Pieces:
        tiler = Tiler(self._geometry.width, self._geometry.height, self._family.resample, self._family.padding)
        if isinstance(part, Picture):
            return self._family.image(part, tiler)
        rate = self._files.tokens_per_second or _POSITIONS_PER_SECOND
        return self._family.video(Video(part.frames, part.fps, rate), tiler)

    @cached_property
    def _geometry(self) -> Geometry:
        return read_geometry(self._family, self._open_encoder().tensors, self._files.size)

    @cached_property
    def _outputs(self) -> EncoderOutputs:
        return EncoderOutputs(self._open_encoder(), self._geometry)

    @cached_property
    def _identity(self) -> bytes:
        """All that changes a tile's rows, but for its pixels."""
        geometry = self._geometry
        return f"{self._family.name} {geometry.width}x{geometry.height} {self._open_encoder().identity}".encode()


def why_no_pictures(model: Model, layout: Layout | None) -> str | None:
    """None if the model takes pictures. Without a `layout`, from the files alone."""
    if model.embeds and not model.embeds_pictures:
        return f"{model.name} embeds only text, and takes no images. Use Qwen3-VL-Embedding."
    if not model.vision:
        return f"{model.name} is a text model, and takes no images. Use a vision-language model, such as Qwen3-VL."
    if not (family := family_of(model)):
        known = ", ".join(family.name for family in FAMILIES)
        return f"Images are not supported for {model.vision.family}, only text. They work with {known}."
    if family.mrope and layout and any(layout.position_rows[rows] == 1 for rows in layout.chunks):
        return (
            f"This build of {family.name} reads only text: it takes one position for each token, and pictures need "
            "three. Use a build whose 'indices' input has three rows."
        )
    if model.config.values.get("use_bidirectional_attention") == "vision":  # Gemma 4 above E4B
        return f"{model.name} reads only text: a picture's tokens must see the later ones, and these layers are causal."
    if model.weights and not model.vision.problem:
        from axllm.sim.encoders import why_not_simulated

        return why_not_simulated(model)
    return model.vision.problem


def input_modalities(model: Model, layout: Layout | None) -> list[str]:
    return ["text"] if why_no_pictures(model, layout) else ["text", "image", "video"]
