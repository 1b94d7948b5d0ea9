#!/usr/bin/env python3
"""Times PowerInfer and llama.cpp on the same sentences, GGUF file and cores, through /v1/embeddings over loopback.

llama.cpp runs with each of several settings, and its best counts. The figures are printed as JSON.
"""

import argparse
import array
import base64
import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from confine import Failure, on_cores
from servers import post, serving
from side_by_side import positive

WHO = ["the engineer", "a young violinist", "our neighbour", "the committee", "an exhausted courier", "Dr. Okafor"]
DID = ["repaired", "photographed", "reconsidered", "sold", "misunderstood", "catalogued", "painted", "inherited"]
WHAT = ["the old bridge", "seventeen letters", "a thermodynamics textbook", "the quarterly budget", "a wooden canoe"]
WHEN = ["before dawn", "in 1987", "despite the rain", "on a crowded train to Lisbon", "without telling anyone", "twice"]
JOINS = [", and ", " because ", ", although ", " while "]
# Sequences at once, tokens in a step, and flash attention.
PEER_SETTINGS = [(parallel, max(512, 32 * parallel), flash) for parallel in (1, 4, 16, 64) for flash in ("on", "off")]


def sentences(count: int) -> list[str]:
    """Each has one to three clauses, and they are the same in every run."""
    draw = random.Random(0)

    def clause() -> str:
        return " ".join(draw.choice(words) for words in (WHO, DID, WHAT, WHEN))

    texts = [clause() + "".join(draw.choice(JOINS) + clause() for _ in range(draw.randrange(3))) for _ in range(count)]
    return [f"{text[0].upper()}{text[1:]}." for text in texts]


def embed(url: str, texts: list[str], batch: int) -> tuple[list[list[float]], int]:
    """The vectors, and the count of their tokens. It asks for base64, as OpenAI's client does."""
    vectors, tokens = [], 0
    for start in range(0, len(texts), batch):
        answer = post(f"{url}/v1/embeddings", {"input": texts[start : start + batch], "encoding_format": "base64"})
        vectors += [array.array("f", base64.b64decode(item["embedding"])).tolist() for item in answer["data"]]
        tokens += answer["usage"]["prompt_tokens"]
    return vectors, tokens


def measure(
    command: Sequence[object], texts: list[str], batch: int, runs: int
) -> tuple[dict[str, Any], list[list[float]]]:
    seconds = []
    with serving(command) as url:
        embed(url, [f"To warm up: {text}" for text in texts[:64]], batch)
        for _ in range(runs):
            start = time.perf_counter()
            vectors, tokens = embed(url, texts, batch)
            seconds.append(time.perf_counter() - start)
    figures = {"sentences_per_second": round(len(texts) / statistics.median(seconds), 1), "tokens": tokens}
    print(" ", figures, file=sys.stderr)
    return figures, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an embedding model's GGUF file")
    parser.add_argument("--bin", type=Path, default=Path("target/release"), help="the folder of `powerinfer`")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of `llama-server`")
    parser.add_argument("--cores", type=positive, default=2)
    parser.add_argument("--sentences", type=positive, default=1000)
    parser.add_argument("--batch", type=positive, default=1000, help="sentences in a request")
    parser.add_argument("--runs", type=positive, default=3, help="their median counts")
    args = parser.parse_args()
    texts = sentences(args.sentences)

    with on_cores(args.cores):
        command = [args.bin / "powerinfer", "up", args.model, "--target", "cpu", "--threads", args.cores]
        ours, our_vectors = measure(command, texts, args.batch, args.runs)
        tried = []
        for parallel, rows, flash in PEER_SETTINGS:
            flags = f"-t {args.cores} -ngl 0 -np {parallel} -c {512 * parallel} -b {rows} -ub {rows} -fa {flash}"
            command = [args.peer / "llama-server", "-m", args.model, "--embeddings", "--cache-ram", 0, *flags.split()]
            figures, their_vectors = measure(command, texts, args.batch, args.runs)
            tried.append(figures | {"flags": flags})
    best = max(tried, key=lambda figures: figures["sentences_per_second"])
    cosines = [sum(x * y for x, y in zip(*pair, strict=True)) for pair in zip(our_vectors, their_vectors, strict=True)]
    ratio = round(ours["sentences_per_second"] / best["sentences_per_second"], 2)
    print(json.dumps({"powerinfer": ours, "llama.cpp": best, "ratio": ratio, "least_cosine": round(min(cosines), 5)}))


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
