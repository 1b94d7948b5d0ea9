#!/usr/bin/env python3
"""Times how long PowerInfer's server and llama.cpp's take to read an image, at the shape of Qwen3.5's encoder.

A request with a new image is timed up to its first token, and so is one with as many tokens of text in the image's
place. Their difference is the reading. llama.cpp runs with each of several settings, and its best counts.
"""

import argparse
import base64
import io
import json
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import encoder_file
import numpy as np
import write_model
from confine import Failure, on_cores
from engines import Json, Ours
from gguf import GGMLQuantizationType as Type
from PIL import Image
from rows import CPU_ALONE, EXPERTS, Row
from servers import post, serving
from shapes import SHAPES
from side_by_side import positive

TOKEN_PIXELS = 32
CONTEXT = 8192


def picture(rng: np.random.Generator, side: int) -> Json:
    """A PNG file of random squares, which is about as large as a screenshot's."""
    image = Image.fromarray(rng.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
    image.resize((side, side), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def digits(rng: np.random.Generator, side: int) -> Json:
    """Each is a token."""
    return {"type": "text", "text": "".join(map(str, rng.integers(0, 10, (side // TOKEN_PIXELS) ** 2)))}


def first_token_seconds(url: str, part: Json, side: int) -> float:
    request = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    tokens = post(f"{url}/v1/chat/completions", request)["usage"]["prompt_tokens"]
    seconds = time.perf_counter() - start
    if not 0 <= tokens - (side // TOKEN_PIXELS) ** 2 < 32:
        raise Failure(f"the prompt had {tokens} tokens, so the image was resized")
    return seconds


def measure(command: Sequence[object], side: int, runs: int, warm_side: int) -> Json:
    rng = np.random.default_rng(0)
    with serving(command) as url:
        for make in (picture, digits):
            first_token_seconds(url, make(rng, warm_side), warm_side)
        each = [[first_token_seconds(url, make(rng, side), side) for make in (picture, digits)] for _ in range(runs)]
    image, text = map(statistics.median, zip(*each, strict=True))
    figures = {"image_seconds": round(image, 4), "text_seconds": round(text, 4), "reading": round(image - text, 4)}
    print(" ", figures, file=sys.stderr)
    return figures


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peer", type=Path, required=True, metavar="DIR", help="the folder of llama-server")
    add("--bin", type=Path, default=Path(__file__).parent.parent / "target/release", metavar="DIR", help="our commands")
    add("--type", choices=["F16", "BF16", "Q8_0"], default="F16", help="of the encoder's matrices")
    add("--side", type=positive, default=1024, metavar="PIXELS", help="a multiple of 32, from 256 to 2,048")
    add("--layers", type=positive, default=encoder_file.LAYERS, metavar="N", help="of the encoder")
    add("--model", type=Path, metavar="FILE", help=f"from `write_model.py {EXPERTS}` (default: its first 4 layers)")
    add("--cores", type=positive, default=2, metavar="N")
    add("--runs", type=positive, default=3, metavar="N", help="take the median of so many")
    add("--gpu", action="store_true", help="run both on the first GPU")
    add("--gib", type=float, help="the GPU's memory that we may use; llama.cpp may use all")
    add("--processors", type=positive, metavar="N", help="the GPU's processors that both may use")
    add("--fewer", default="", metavar="COMMAND", help="limits the GPU's processors; {processors} is filled in")
    add("--work", type=Path, metavar="DIR", help="holds the files meanwhile (default: the temporary folder)")
    args = parser.parse_args()
    if bool(args.processors) != bool(args.fewer) or ((args.gib or args.processors) and not args.gpu):
        parser.error("--processors and --fewer go together, and like --gib they need --gpu")
    if args.side not in range(256, 2049, TOKEN_PIXELS):
        parser.error("--side takes a multiple of 32, from 256 to 2,048")
    return args


def compare(args: argparse.Namespace, work: Path) -> Json:
    model, encoder, ours = (args.model or work / "model.gguf", work / "encoder.gguf", Ours(args.bin, work))
    if not args.model:
        write_model.write(EXPERTS, model, write_model.Options(layers=4))
    encoder_file.write(encoder, Type[args.type], args.layers, SHAPES[EXPERTS].width)
    limits = {"on_gpu": args.gpu, "gpu_gib": args.gib, "processors": args.processors, "cores": args.cores}
    ours.compile(
        Row("", "", EXPERTS, None, None, context=CONTEXT, compile_flags=("--mmproj", str(encoder)), **limits), model
    )

    fewer = shlex.split(args.fewer.replace("{processors}", str(args.processors)))
    # On a CPU, a small image warms all that there is to warm.
    timing = (args.side, args.runs, args.side if args.gpu else 256)
    own = measure([*fewer, args.bin / "powerinfer-serve", ours.artifact, "--threads", args.cores], *timing)
    peer = [*fewer, args.peer / "llama-server", "-m", model, "--mmproj", encoder, "-t", args.cores, "-c", CONTEXT]
    common = f"{'-ngl 99' if args.gpu else f'{CPU_ALONE} --no-mmproj-offload'} -np 1 -ub 2048 --cache-ram 0 -fit off"
    tried = [measure([*peer, *common.split(), "-fa", flash], *timing) | {"-fa": flash} for flash in ("on", "off")]
    best = min(tried, key=lambda figures: figures["reading"])
    return {"powerinfer": own, "llama.cpp": best, "ratio": round(best["reading"] / own["reading"], 2)}


if __name__ == "__main__":
    try:
        options = arguments()
        with tempfile.TemporaryDirectory(dir=options.work) as folder, on_cores(options.cores):
            print(json.dumps(compare(options, Path(folder).absolute())))
    except (Failure, OSError) as problem:
        sys.exit(f"error: {problem}")
