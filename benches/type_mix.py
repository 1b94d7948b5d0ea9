"""Gives each tensor the type that `llama-quantize` gives it in the model's quant."""

from architectures import Decoder
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from tensors import Role, Tensor

# For rows that are no multiple of 256 wide. The IQ types all become IQ4_NL.
NARROW = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
TABLES = ("token_embd.weight", "per_layer_token_embd.weight")


def favoured(count: int) -> list[int]:
    """The places that get more bits: the first and last eighths, and every third one between."""
    first, last = count // 8, 7 * count // 8
    return [*range(first), *range(first + 2, last, 3), *range(last, count)]


def in_six_bits(model: Decoder, names: list[str]) -> set[str]:
    # Values are counted among the layers that have them, and `down` among all layers.
    values = [name for name in names if name.endswith((".attn_v.weight", ".attn_qkv.weight"))]
    values = [name for name in values if not name.startswith(f"blk.{model.layers}.")]
    downs = tuple(f"blk.{layer}.ffn_down" for layer in favoured(model.layers))
    chosen = {values[place] for place in favoured(len(values))} | {name for name in names if name.startswith(downs)}
    return chosen | set(TABLES if model.is_tied else ["output.weight"])


def mix(model: Decoder, layer_type: Type | None = None) -> dict[Tensor, Type]:
    """In the file's order. `layer_type` replaces the quant's choice for the matrices in the layers."""
    tensors = list(model.tensors())
    finer = in_six_bits(model, [tensor.name for tensor in tensors])

    def wanted(tensor: Tensor) -> Type:
        if tensor.role in (Role.FLOATS, Role.ROUTER):
            return Type.F32
        if tensor.role is Role.GRAMS:
            return Type.IQ4_NL
        if tensor.name == "per_layer_model_proj.weight":
            return Type.BF16
        if tensor.role is Role.EMBEDDING and model.embedding_type:
            return Type[model.embedding_type]
        if layer_type and tensor.name.startswith("blk."):
            return layer_type
        if model.quant == "MXFP4_MOE":
            return Type.MXFP4 if "_exps." in tensor.name else Type.Q8_0
        return Type.Q6_K if tensor.name in finer else Type.Q4_K

    def fitting(kind: Type, width: int) -> Type:
        return kind if width % GGML_QUANT_SIZES[kind][0] == 0 else NARROW.get(kind, Type.IQ4_NL)

    return {tensor: fitting(wanted(tensor), tensor.shape[-1]) for tensor in tensors}
