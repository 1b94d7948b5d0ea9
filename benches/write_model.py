#!/usr/bin/env python3
"""Writes a GGUF file with a real model's shapes and type mix, and random weights. See docs/benchmarks.md."""

import argparse
import math
import os
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from architectures import Decoder, Qwen35, Value
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from random_weights import CODED, Weights
from shapes import SHAPES
from tensors import Role, Tensor
from type_mix import mix

SCALARS = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class Options:
    layers: int | None = None
    is_hollow: bool = False
    layer_type: Type | None = None
    skew: float = 0.6
    seed: int = 0
    drafts: bool = False


def add_key(writer: gguf.GGUFWriter, key: str, value: Value) -> None:
    if isinstance(value, list):
        writer.add_array(key, value)
    elif isinstance(value, tuple):
        writer.add_key_value(key, list(value), GGUFValueType.ARRAY, GGUFValueType.UINT64)
    else:
        writer.add_key_value(key, value, SCALARS[type(value)])


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """A stand-in of the real size: bytes, pairs of letters, then numbered tokens that no text gives."""
    # Byte-level BPE spells a byte that does not print as a character from U+0100 on.
    unprintable = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    letters = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]
    pairs = [(left, right) for left in letters[ord(" ")] + ascii_lowercase for right in ascii_lowercase]
    words = letters + [left + right for left, right in pairs]
    words += [f"[{token}]" for token in range(len(words), size - len(MARKS))]
    kinds = [int(gguf.TokenType.NORMAL)] * len(words) + [int(gguf.TokenType.CONTROL)] * len(MARKS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    # Naming the items' type saves the writer from checking each.
    writer.add_key_value(gguf.Keys.Tokenizer.LIST, words + MARKS, GGUFValueType.ARRAY, GGUFValueType.STRING)
    writer.add_key_value(gguf.Keys.Tokenizer.TOKEN_TYPE, kinds, GGUFValueType.ARRAY, GGUFValueType.INT32)
    writer.add_token_merges([f"{left} {right}" for left, right in pairs])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def size_bytes(tensor: Tensor, kind: Type) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_weights * block_bytes


def aligned(offset: int) -> int:
    return offset + -offset % gguf.GGUF_DEFAULT_ALIGNMENT


def write_header(path: Path, name: str, model: Decoder, types: dict[Tensor, Type]) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("model")
    writer.add_name(f"{name} with random weights")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{model.quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in model.keys().items():
        add_key(writer, f"{model.architecture}.{key}", value)
    add_vocabulary(writer, model.vocabulary)
    write_index(writer, types)


def write_index(writer: gguf.GGUFWriter, types: dict[Tensor, Type]) -> None:
    for tensor, kind in types.items():
        # Any dtype but bytes says that the shape counts weights.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size_bytes(tensor, kind), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def write_data(path: Path, types: dict[Tensor, Type], weights: Weights, *, is_hollow: bool) -> None:
    with path.open("r+b") as file:
        offset = aligned(file.seek(0, os.SEEK_END))
        for tensor, kind in types.items():
            # Floats with no deviation are settings, such as a rotary's divisors, which a reader may refuse as zeros.
            if not is_hollow or tensor.deviation == 0:
                file.seek(offset)
                file.writelines(piece.data for piece in weights.pieces(tensor, kind))
            offset = aligned(offset + size_bytes(tensor, kind))
        file.truncate(offset)
        if not is_hollow:
            # Otherwise the system would still be writing while the file is timed.
            os.fsync(file.fileno())


def write(shape: str, path: Path, options: Options) -> None:
    model = replace(SHAPES[shape], layers=options.layers or SHAPES[shape].layers)
    if isinstance(model, Qwen35):
        model = replace(model, drafts=options.drafts)
    types = mix(model, options.layer_type)
    needed = sum(size_bytes(tensor, kind) for tensor, kind in types.items())
    free = shutil.disk_usage(path.parent).free
    if needed > free and not options.is_hollow:
        raise OSError(f"{path} needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} free")
    embedding_type = next(kind for tensor, kind in types.items() if tensor.role is Role.EMBEDDING)
    # A file that was cut short never has the output's name.
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        write_header(draft, shape, model, types)
        write_data(draft, types, Weights(options.seed, options.skew, embedding_type), is_hollow=options.is_hollow)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shape", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    add("output", type=Path, metavar="FILE")
    add("--layers", type=int, metavar="N", help="only so many")
    add("--hollow", action="store_true", help="leave the weights as a hole, which takes no room and reads as zeros")
    add("--type", choices=CODED, metavar="TYPE", help=f"for all the layers' matrices: {', '.join(CODED)}")
    add("--skew", type=float, default=Options.skew, help="how much routers favour some experts (default: %(default)s)")
    add("--seed", type=int, default=Options.seed, metavar="N", help="(default: %(default)s)")
    add("--mtp", action="store_true", help="add Qwen's block that drafts")
    args = parser.parse_args()
    if args.mtp and not isinstance(SHAPES[args.shape], Qwen35):
        parser.error(f"{args.shape} has no block that drafts; leave out --mtp")
    most = SHAPES[args.shape].layers
    if args.layers is not None and not 1 <= args.layers <= most:
        parser.error(f"--layers takes 1 to {most} for {args.shape}, not {args.layers}")
    if args.seed < 0 or not 0 <= args.skew < math.inf:
        parser.error("--seed and --skew take numbers from 0 up")
    if not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent}")
    if args.output.exists() and not args.output.is_file():
        parser.error(f"{args.output} is not a plain file, so it cannot be replaced")
    return args


def main() -> None:
    args = arguments()
    layer_type = Type[args.type] if args.type else None
    write(args.shape, args.output, Options(args.layers, args.hollow, layer_type, args.skew, args.seed, args.mtp))


if __name__ == "__main__":
    try:
        main()
    except OSError as problem:
        sys.exit(f"error: {problem}")
