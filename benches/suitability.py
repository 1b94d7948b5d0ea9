#!/usr/bin/env python3
"""Prints the README's table of which model suits which card and how much RAM. It plans, and measures nothing."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from confine import Failure
from engines import Json, complaint, run
from shapes import SHAPES
from write_model import Options, write

MODELS = {
    "qwen3-8b": "Qwen3-8B",
    "gpt-oss-20b": "gpt-oss-20b",
    "gemma4-26b-a4b": "Gemma 4 26B-A4B",
    "qwen3.8-27b": "Qwen3.8-27B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "qwen3.8-flash-next": "Qwen3.8-Flash-Next",
}
# A card, what it is called, and GiB of RAM.
MACHINES = [
    ("1050ti", "GTX 1050 Ti 4 GB", 16),
    ("4060", "RTX 4060 8 GB", 16),
    ("4060", "RTX 4060 8 GB", 32),
    ("3060", "RTX 3060 12 GB", 32),
    ("3060", "RTX 3060 12 GB", 64),
]
CONTEXT = 32768


def target(card: str, ram_gib: int) -> str:
    """A desktop under Windows, which pins half of its RAM."""
    host = f'cores = 6\nread_gbps = 35\ndisk_gbps = 3\nmemory = "{ram_gib}GiB"\npinned = "{ram_gib // 2}GiB"'
    return f'version = 3\n[host]\n{host}\n[[gpu]]\nname = "{card}"\n'


def place(plan: Json) -> str:
    return "disk" if plan["disk_bytes_per_token"] else "RAM" if plan["hot_fraction"] < 1 else "GPU"


def cell(commands: Path, model: Path, machine: Path) -> str:
    flags = ["--target", machine, "--ctx", CONTEXT, "--parallel", 1, "--dry-run", "--json"]
    done = run([commands / "powerinfer-compile", model, *flags])
    if done.returncode != 0:
        raise complaint(done)
    plan = json.loads(done.stdout)
    speed = plan["predicted_decode_tps"]
    return f"{speed:.{int(speed < 10)}f} ({place(plan)})"


def table(commands: Path, shapes: list[str], work: Path) -> str:
    machines = [f"{name}, {gib} GB of RAM" for _, name, gib in MACHINES]
    heads = ["Writing, in predicted tokens a second", "File", *machines]
    lines, model, machine = [heads, ["---"] * len(heads)], work / "model.gguf", work / "machine.toml"
    for shape in shapes:
        write(shape, model, Options(is_hollow=True))
        lines.append([MODELS.get(shape, shape), f"{model.stat().st_size / 1e9:.0f} GB"])
        for card, _, gib in MACHINES:
            machine.write_text(target(card, gib))
            lines[-1].append(cell(commands, model, machine))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=list(MODELS), metavar="SHAPE", help="those of write_model.py")
    add("--bin", type=Path, default=Path(__file__).parent.parent / "target/release", metavar="DIR", help="our commands")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        print(table(args.bin, args.shapes, Path(work)))


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as problem:
        sys.exit(f"error: {problem}")
