"""The encoders that the simulator runs, in float32. Each is a class, and a row of `TOWERS` or `AUDIO_TOWERS`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from axllm.base.errors import InputError, ModelError
from axllm.base.tensors import Array, StoredTensor, to_float32
from axllm.device.encoder import Encoder, Spent
from axllm.model.axmodel import Tensor, Tensors
from axllm.model.checkpoint import checked_tensor, read_tensors
from axllm.model.config import Config
from axllm.model.description import Model
from axllm.sim.kernels import Step, attend_all, gated, gelu, gelu_tanh, layer_norm, rms_norm, rotate, rotation_table

Encode = Callable[..., list[Array]]  # from the inputs to the outputs


class Tower(ABC):
    """A checkpoint's encoder, with the tensors that it has once it is compiled. Making one reads no weights."""

    tensors: Tensors
    eps = 1e-6
    activation = "gelu_pytorch_tanh"  # where a checkpoint does not say otherwise

    def __init__(self, model: Model, config: Config, activation_key: str) -> None:
        self.model, self.config = model, config
        if (activation := config.value(activation_key, self.activation)) != self.activation:
            raise ModelError(f"The simulator's encoder does not have the activation '{activation}'.")

    @abstractmethod
    def load(self) -> Encode:
        """Read the weights."""

    @cached_property
    def _weights(self) -> dict[str, StoredTensor]:
        """Checkpoints differ in whether their names begin with `model.`."""
        return {name.removeprefix("model."): tensor for name, tensor in read_tensors(self.model.weights).items()}

    def _read(self, name: str, *shape: int) -> Array:
        return to_float32(checked_tensor(self._weights, name, shape, self.model.folder).read())

    def _linear(self, name: str, outputs: int, inputs: int) -> Step:
        matrix, bias = self._read(f"{name}.weight", outputs, inputs).T, self._read(f"{name}.bias", outputs)
        return lambda x: x @ matrix + bias

    def _layer_norm(self, name: str, size: int) -> Step:
        weight, bias = self._read(f"{name}.weight", size), self._read(f"{name}.bias", size)
        return partial(layer_norm, weight=weight, bias=bias, eps=self.eps)

    def _self_attention(self, name: str, size: int, heads: int) -> Step:
        qkv = [self._linear(f"{name}.{side}_proj", size, size) for side in "qkv"]
        out = self._linear(f"{name}.out_proj", size, size)
        return lambda x: out(attend_all(*(project(x).reshape(len(x), heads, -1) for project in qkv)))


class ImageTower(Tower):
    mean = std = (0.5, 0.5, 0.5)

    def __init__(self, model: Model) -> None:
        assert model.vision
        self.files = model.vision
        super().__init__(model, model.vision.config.section("vision_config"), "hidden_act")

    def _normaliser(self) -> Step:
        """From RGB bytes to what the tower was trained on. A compiled encoder does this itself."""
        settings = Config.read(self.files.folder / "preprocessor_config.json")
        mean = np.array(settings.items("image_mean", float) or self.mean, np.float32)
        std = np.array(settings.items("image_std", float) or self.std, np.float32)
        if len(mean) != 3 or len(std) != 3 or std.min() <= 0:
            raise ModelError(f"image_mean and image_std in {settings.path} must be three numbers each, for RGB.")
        return lambda pixels: (pixels / np.float32(255) - mean) / std


def _through(steps: list[Step], x: Array) -> Array:
    for step in steps:
        x = step(x)
    return x


def _residual_block(norm1: Step, attention: Step, norm2: Step, mlp: Step) -> Step:
    def block(x: Array) -> Array:
        x = x + attention(norm1(x))
        return x + mlp(norm2(x))

    return block


class SmolVlmTower(ImageTower):
    """A SigLIP transformer, a pixel shuffle, and a projection to text rows. One square tile of RGB bytes goes in."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        config = self.config  # the defaults are those of transformers
        self.hidden, self.heads = config.size("hidden_size", 1152), config.size("num_attention_heads", 16)
        self.depth, self.intermediate = config.size("num_hidden_layers", 12), config.size("intermediate_size", 3072)
        self.eps = config.value("layer_norm_eps", 1e-6)
        side, self.patch = config.size("image_size", 224), config.size("patch_size", 32)
        self.grid = side // self.patch  # patches along a side
        self.shuffle = self.files.config.size("scale_factor", 2)  # patches along a side of what becomes one row
        if side % (self.patch * self.shuffle) or self.hidden % self.heads:
            raise ModelError(f"The simulator cannot run the image encoder in {config.path}: uneven patches or heads.")
        self.output_width = model.config.size("hidden_size")
        rows = (self.grid // self.shuffle) ** 2
        self.tensors = Tensors(
            [Tensor("pixel_values", (1, side, side, 3), np.dtype(np.uint8))],
            [Tensor("last_hidden_state", (1, rows, self.output_width), np.dtype(np.float32))],
        )

    def load(self) -> Encode:
        hidden, grid, normalise = self.hidden, self.grid, self._normaliser()
        kernel = self._read("vision_model.embeddings.patch_embedding.weight", hidden, 3, self.patch, self.patch)
        kernel = kernel.transpose(2, 3, 1, 0).reshape(-1, hidden)  # from (y, x, colour), as a patch is laid out
        offsets = self._read("vision_model.embeddings.position_embedding.weight", grid**2, hidden)
        offsets = offsets + self._read("vision_model.embeddings.patch_embedding.bias", hidden)
        blocks = [self._block(f"vision_model.encoder.layers.{layer}") for layer in range(self.depth)]
        norm = self._layer_norm("vision_model.post_layernorm", hidden)
        connector = self._read("connector.modality_projection.proj.weight", self.output_width, hidden * self.shuffle**2)

        def encode(pixels: Array) -> list[Array]:
            x = _squares(normalise(pixels[0]), self.patch) @ kernel + offsets
            shuffled = _squares(_through([*blocks, norm], x).reshape(grid, grid, hidden), self.shuffle)
            return [(shuffled @ connector.T)[None]]

        return encode

    def _block(self, name: str) -> Step:
        up = self._linear(f"{name}.mlp.fc1", self.intermediate, self.hidden)
        down = self._linear(f"{name}.mlp.fc2", self.hidden, self.intermediate)
        return _residual_block(
            self._layer_norm(f"{name}.layer_norm1", self.hidden),
            self._self_attention(f"{name}.self_attn", self.hidden, self.heads),
            self._layer_norm(f"{name}.layer_norm2", self.hidden),
            lambda x: down(gelu_tanh(up(x))),
        )


def _squares(grid: Array, side: int) -> Array:
    """Cut (height, width, channels) into squares, in reading order, and give each as one row.

    That makes patches of pixels, and is also all that the pixel shuffle does to patches.
    """
    height, width, channels = grid.shape
    squares = grid.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)
    return squares.reshape(-1, side * side * channels)


class _QwenTower(ImageTower):
    """It has one fixed size, as the vendor compiles it.

    The input is uint8 (1, patches, frames * patch * patch, RGB). The patches come block by block, and each block
    of 2 by 2 is merged into one output row.
    """

    default_side: int  # of the vendor's usual build
    default_patch: int

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        config = self.config
        self.hidden, self.heads = config.size("hidden_size"), config.size("num_heads")
        self.depth, self.intermediate = config.size("depth"), config.size("intermediate_size")
        self.patch, self.merge = config.size("patch_size", self.default_patch), config.size("spatial_merge_size", 2)
        self.frames, self.output_width = config.size("temporal_patch_size", 2), config.size("out_hidden_size")
        self.block_width = self.hidden * self.merge**2
        self.deepstack_layers = sorted(config.items("deepstack_visual_indexes", int))
        if self.hidden % (4 * self.heads):
            raise ModelError(f"The simulator cannot run the image encoder in {config.path}: uneven heads.")

        width, height = self.files.size or (self.default_side, self.default_side)
        side = self.patch * self.merge
        if width % side or height % side:
            raise InputError(f"This encoder's width and height must be multiples of {side}, not {width}x{height}.")
        blocks = np.indices((height // side, width // side)).reshape(2, -1, 1)
        within_block = np.indices((self.merge, self.merge)).reshape(2, 1, -1)
        self.places = (blocks * self.merge + within_block).reshape(2, -1)  # each patch's row and column

        pixels = (1, self.places.shape[1], self.frames * self.patch**2, 3)
        names = ["hidden_states_out", *(f"deepstack_feature_{i}" for i in range(len(self.deepstack_layers)))]
        self.tensors = Tensors(
            [Tensor("hidden_states", pixels, np.dtype(np.uint8))],
            [Tensor(name, (blocks.shape[1], self.output_width), np.dtype(np.float32)) for name in names],
        )

    def _patch_embedding(self) -> Step:
        normalise = self._normaliser()
        kernel = self._read("visual.patch_embed.proj.weight", self.hidden, 3, self.frames, self.patch, self.patch)
        matrix = np.moveaxis(kernel, 1, -1).reshape(self.hidden, -1).T
        return lambda pixels: normalise(pixels[0]).reshape(-1, len(matrix)) @ matrix

    def _turns(self) -> Array:
        """Half of a head's frequencies follow the patch's row, and half its column."""
        count = self.hidden // self.heads // 4
        base = self.config.section("rope_parameters").value("rope_theta", 1e4)
        frequencies = base ** -(np.arange(count) / count)
        return rotation_table(np.hstack([np.outer(place, frequencies) for place in self.places]).astype(np.float32))

    def _attention(self, name: str, turns: Array, windows: Array) -> Step:
        """`windows` gives each patch a number. It sees the patches that have the same."""
        qkv = self._linear(f"{name}.attn.qkv", 3 * self.hidden, self.hidden)
        project = self._linear(f"{name}.attn.proj", self.hidden, self.hidden)
        groups = [np.flatnonzero(windows == number) for number in np.unique(windows)]

        def attend(x: Array) -> Array:
            queries, keys, values = qkv(x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
            queries, keys, y = rotate(queries, turns), rotate(keys, turns), np.empty_like(x)
            for group in groups:
                y[group] = attend_all(queries[group], keys[group], values[group])
            return project(y)

        return attend

    def _merger(self, first: str, second: str) -> Step:
        """From each block's patches to one row of the language model."""
        inner = self._linear(first, self.block_width, self.block_width)
        outer = self._linear(second, self.output_width, self.block_width)
        return lambda x: outer(gelu(inner(x.reshape(-1, self.block_width))))


class Qwen3Tower(_QwenTower):
    """Qwen3-VL's, which also gives deepstack features from some of its layers, and Qwen3.5's, which gives none."""

    default_side, default_patch = 384, 16

    def load(self) -> Encode:
        embed, turns = self._patch_embedding(), self._turns()
        offsets = self._position_embeddings() + self._read("visual.patch_embed.proj.bias", self.hidden)
        blocks = [self._block(f"visual.blocks.{layer}", turns) for layer in range(self.depth)]
        merger = self._normed_merger("visual.merger", self.hidden)
        deepstack_mergers = {
            layer: self._normed_merger(f"visual.deepstack_merger_list.{number}", self.block_width)
            for number, layer in enumerate(self.deepstack_layers)
        }

        def encode(pixels: Array) -> list[Array]:
            x, features = embed(pixels) + offsets, []
            for layer, block in enumerate(blocks):
                x = block(x)
                if layer in deepstack_mergers:
                    features.append(deepstack_mergers[layer](x))
            return [merger(x), *features]

        return encode

    def _position_embeddings(self) -> Array:
        """The learned square table, stretched bilinearly so that its corners lie on the corner patches."""
        count = self.config.size("num_position_embeddings", 2304)
        side = int(count**0.5)
        table = self._read("visual.pos_embed.weight", count, self.hidden)[: side * side].reshape(side, side, -1)
        down, across = (
            np.maximum(0, 1 - np.abs(np.linspace(0, side - 1, last + 1)[:, None] - np.arange(side)))
            for last in self.places.max(axis=1)
        )
        stretched = np.einsum("ry,cx,yxh->rch", down, across, table, optimize=True)
        return to_float32(stretched[self.places[0], self.places[1]])

    def _block(self, name: str, turns: Array) -> Step:
        up = self._linear(f"{name}.mlp.linear_fc1", self.intermediate, self.hidden)
        down = self._linear(f"{name}.mlp.linear_fc2", self.hidden, self.intermediate)
        return _residual_block(
            self._layer_norm(f"{name}.norm1", self.hidden),
            self._attention(name, turns, windows=np.zeros(len(turns), int)),
            self._layer_norm(f"{name}.norm2", self.hidden),
            lambda x: down(gelu_tanh(up(x))),
        )

    def _normed_merger(self, name: str, norm_width: int) -> Step:
        norm = self._layer_norm(f"{name}.norm", norm_width)
        merge = self._merger(f"{name}.linear_fc1", f"{name}.linear_fc2")
        return lambda x: merge(norm(x.reshape(-1, norm_width)))


class Qwen25Tower(_QwenTower):
    """Most of its layers attend only within square windows."""

    activation = "silu"
    default_side, default_patch = 448, 14
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

    def load(self) -> Encode:
        embed, turns = self._patch_embedding(), self._turns()
        window_side = max(self.config.size("window_size", 112) // self.patch // self.merge, 1) * self.merge
        rows, columns = self.places // window_side
        windows = rows * (columns.max() + 1) + columns
        full_layers = self.config.items("fullatt_block_indexes", int)
        blocks = [
            self._block(f"visual.blocks.{layer}", turns, np.zeros_like(windows) if layer in full_layers else windows)
            for layer in range(self.depth)
        ]
        norm, merge = self._norm("visual.merger.ln_q"), self._merger("visual.merger.mlp.0", "visual.merger.mlp.2")

        return lambda pixels: [_through([embed, *blocks, norm, merge], pixels)]

    def _block(self, name: str, turns: Array, windows: Array) -> Step:
        gate = self._linear(f"{name}.mlp.gate_proj", self.intermediate, self.hidden)
        up = self._linear(f"{name}.mlp.up_proj", self.intermediate, self.hidden)
        down = self._linear(f"{name}.mlp.down_proj", self.hidden, self.intermediate)
        return _residual_block(
            self._norm(f"{name}.norm1"),
            self._attention(name, turns, windows),
            self._norm(f"{name}.norm2"),
            lambda x: down(gated(np.hstack((gate(x), up(x))), gelu=False)),
        )

    def _norm(self, name: str) -> Step:
        return partial(rms_norm, weight=self._read(f"{name}.weight", self.hidden), eps=self.eps)


class _AudioTower(Tower):
    """Half of Qwen3-ASR's encoder. It takes 30 seconds, as the vendor compiles it."""

    activation, eps = "gelu", 1e-5
    seconds, frames_per_second, rows_per_second = 30, 100, 13

    def __init__(self, model: Model) -> None:
        assert model.audio
        super().__init__(model, model.audio.config, "activation_function")
        self.hidden, self.heads = self.config.size("d_model"), self.config.size("encoder_attention_heads")
        self.rows = self.seconds * self.rows_per_second
        if 2 * self.config.size("n_window", 50) != self.frames_per_second or self.hidden % self.heads:
            raise ModelError(f"The simulator cannot run the n_window or the audio heads in {self.config.path}.")


class AudioFrontend(_AudioTower):
    """Three convolutions over each second of log-mel frames. Positions count from the start of that second."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.bands = self.config.size("num_mel_bins", 128)
        self.tensors = Tensors(
            [Tensor("input_features", (1, self.seconds * self.frames_per_second, self.bands), np.dtype(np.float32))],
            [Tensor("conv_output", (1, self.rows, self.hidden), np.dtype(np.float32))],
        )

    def load(self) -> Encode:
        channels, half = self.config.size("downsample_hidden_size", 480), self.hidden // 2
        steps = [self._convolution(n, channels, inputs) for n, inputs in enumerate((1, channels, channels), 1)]
        projection = self._read("audio_tower.conv_out.weight", self.hidden, channels * -(-self.bands // 8)).T
        angles = np.outer(np.arange(self.rows_per_second), 1e4 ** -(np.arange(half) / (half - 1)))
        positions = to_float32(np.hstack((np.sin(angles), np.cos(angles))))

        def rows_of(frames: Array) -> Array:
            x = _through(steps, frames.T[:, :, None]).transpose(1, 2, 0)  # (rows, channels, bands)
            return to_float32(x.reshape(len(x), -1) @ projection + positions)

        padding = rows_of(np.zeros((self.frames_per_second, self.bands), np.float32))

        def encode(mel: Array) -> list[Array]:
            seconds = np.split(mel[0], self.seconds)
            return [np.concatenate([rows_of(frames) if frames.any() else padding for frames in seconds])[None]]

        return encode

    def _convolution(self, number: int, outputs: int, inputs: int) -> Step:
        """3 by 3 with a stride of 2, over (bands, frames, channels)."""
        kernel = self._read(f"audio_tower.conv2d{number}.weight", outputs, inputs, 3, 3)
        bias = self._read(f"audio_tower.conv2d{number}.bias", outputs)

        def convolve(x: Array) -> Array:
            patches = sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), axis=(0, 1))[::2, ::2]
            return gelu(np.tensordot(patches, kernel, ((2, 3, 4), (1, 2, 3))) + bias)

        return convolve


class AudioTransformer(_AudioTower):
    """Rows attend within stretches of a few seconds, and only to those that the mask shows."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.output_width = model.config.size("hidden_size")
        rows = Tensor("input_features", (1, self.rows, self.hidden), np.dtype(np.float32))
        self.tensors = Tensors(
            [rows, Tensor("feature_attention_mask", (1, self.rows), np.dtype(np.uint8))],
            [Tensor("audio_features", (1, self.rows, self.output_width), np.dtype(np.float32))],
        )

    def load(self) -> Encode:
        stretch = max(self.config.size("n_window_infer", 800) // self.frames_per_second, 1) * self.rows_per_second
        steps = [self._block(f"audio_tower.layers.{layer}") for layer in range(self.config.size("encoder_layers"))]
        # Qwen's checkpoints have the first name, and those of transformers the second.
        name = "audio_tower.proj" if "audio_tower.proj1.weight" in self._weights else "multi_modal_projector.linear_"
        steps += [self._layer_norm("audio_tower.ln_post", self.hidden)]
        steps += [self._linear(f"{name}1", self.hidden, self.hidden), gelu]
        steps += [self._linear(f"{name}2", self.output_width, self.hidden)]

        def encode(x: Array, mask: Array) -> list[Array]:
            y, shown = np.zeros((1, self.rows, self.output_width), np.float32), np.flatnonzero(mask)
            for start in range(0, len(shown), stretch):
                rows = shown[start : start + stretch]
                y[0, rows] = _through(steps, x[0, rows])
            return [y]

        return encode

    def _block(self, name: str) -> Step:
        inner = self.config.size("encoder_ffn_dim")
        up, down = self._linear(f"{name}.fc1", inner, self.hidden), self._linear(f"{name}.fc2", self.hidden, inner)
        return _residual_block(
            self._layer_norm(f"{name}.self_attn_layer_norm", self.hidden),
            self._self_attention(f"{name}.self_attn", self.hidden, self.heads),
            self._layer_norm(f"{name}.final_layer_norm", self.hidden),
            lambda x: down(gelu(up(x))),
        )


OpenTower = Callable[[Model], Tower]
AUDIO_TOWERS: list[OpenTower] = [AudioFrontend, AudioTransformer]  # in the order that they run
# By `VisionFiles.family`.
TOWERS: dict[str, type[ImageTower]] = {
    "SmolVLM": SmolVlmTower,
    "SmolVLM2": SmolVlmTower,
    "Qwen2.5-VL": Qwen25Tower,
    "Qwen3-VL": Qwen3Tower,
    "Qwen3.5": Qwen3Tower,
}


def why_not_simulated(model: Model) -> str | None:
    family = model.vision.family if model.vision else "a text model"
    if family in TOWERS:
        return None
    return f"The simulator runs the image encoders of {', '.join(TOWERS)}, but not that of {family}."


def open_sim_encoder(model: Model) -> Tower:
    if not model.vision or model.vision.family not in TOWERS:
        raise ModelError(why_not_simulated(model))
    return TOWERS[model.vision.family](model)


class SimulatedEncoder(Encoder):
    def __init__(self, model: Model, hidden: int, spent: Spent, open_tower: OpenTower) -> None:
        super().__init__(model, hidden, spent)
        self._open_tower = open_tower
        self._encode: Encode | None = None

    @cached_property
    def _tower(self) -> Tower:
        return self._open_tower(self._model)

    @cached_property
    def identity(self) -> str:
        """The settings. The weights are among the model's own."""
        vision = self._model.vision
        assert vision
        preprocessor = Config.read(vision.folder / "preprocessor_config.json")
        return json.dumps([vision.size, vision.config.values["vision_config"], preprocessor.values], sort_keys=True)

    def _declared_tensors(self) -> Tensors:
        return self._tower.tensors

    def _load(self) -> Tensors:
        self._encode = self._tower.load()
        return self._tower.tensors

    def _run(self, inputs: list[Array]) -> list[Array]:
        assert self._encode
        with np.errstate(all="ignore"):  # like a device, pass NaN on without a word
            return self._encode(*inputs)

    def _unload(self) -> None:
        self._encode = None
