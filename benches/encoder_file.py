"""Writes an `mmproj` file with the shape of Qwen3.5's encoder of images, and random weights."""

from collections.abc import Iterator
from pathlib import Path

import gguf
from architectures import Value
from gguf import GGMLQuantizationType as Type
from random_weights import Weights
from tensors import BRANCH_GAIN, Role, Tensor, floats, matrix, norm
from write_model import add_key, write_data, write_index

LAYERS, WIDTH, HEADS, FFN_WIDTH, PATCH, POSITIONS = 27, 1152, 16, 4304, 16, 48


def affine(name: str, rows: int, columns: int, gain: float = 1.0) -> list[Tensor]:
    return [matrix(name, rows, columns, gain=gain), floats(f"{name}.bias", rows)]


def layer_norm(name: str) -> list[Tensor]:
    return [norm(name, WIDTH), floats(f"{name}.bias", WIDTH)]


def tensors(layers: int, model_width: int) -> Iterator[Tensor]:
    # One for each of two frames.
    for name in ("weight", "weight.1"):
        yield Tensor(f"v.patch_embd.{name}", (WIDTH, 3, PATCH, PATCH), Role.MATRIX, 0.05)
    yield floats("v.patch_embd.bias", WIDTH)
    yield floats("v.position_embd.weight", POSITIONS**2, WIDTH, deviation=0.5)
    for layer in (f"v.blk.{index}" for index in range(layers)):
        yield from layer_norm(f"{layer}.ln1") + affine(f"{layer}.attn_qkv", 3 * WIDTH, WIDTH)
        yield from affine(f"{layer}.attn_out", WIDTH, WIDTH, BRANCH_GAIN)
        yield from layer_norm(f"{layer}.ln2") + affine(f"{layer}.ffn_up", FFN_WIDTH, WIDTH)
        yield from affine(f"{layer}.ffn_down", WIDTH, FFN_WIDTH, BRANCH_GAIN)
    yield from (layer_norm("v.post_ln") + affine("mm.0", 4 * WIDTH, 4 * WIDTH) + affine("mm.2", model_width, 4 * WIDTH))


def write(path: Path, kind: Type, layers: int, model_width: int) -> None:
    keys: dict[str, Value] = {
        "projection_dim": model_width,
        "image_size": PATCH * POSITIONS,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN_WIDTH,
        "block_count": layers,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": 2,
    }
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for key, value in keys.items():
        add_key(writer, f"clip.vision.{key}", value)

    def type_of(tensor: Tensor) -> Type:
        """As llama.cpp's converter has it."""
        if tensor.role is not Role.MATRIX or (len(tensor.shape) > 2 and kind is not Type.F16):
            return Type.F32
        return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind

    types = {tensor: type_of(tensor) for tensor in tensors(layers, model_width)}
    write_index(writer, types)
    write_data(path, types, Weights(0, 0.0, kind), is_hollow=False)
