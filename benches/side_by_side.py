#!/usr/bin/env python3
"""Times PowerInfer and a given llama.cpp on the same files, cores and GPU memory. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, cached_property, partial
from pathlib import Path

import report
from confine import Failure, LittleRam, leaving_gpu_memory, on_cores
from engines import Json, Ours, Peer, medians
from model_files import ModelFiles
from rows import ALL_ROWS, CPU_ALONE, MODELS, NOT_MAPPED, ROWS, TRAINED, Row

VERSION = 1


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no =")
    return name, os.path.expanduser(value)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", type=pair, action="append", default=[], metavar="NAME=FILE", help="in place of random weights")
    add("--layers", type=positive, metavar="N", help="write files with at most so many layers")
    add("--peer", type=Path, metavar="DIR", help="the folder of llama-batched-bench")
    add("--peer-avx2", type=Path, metavar="DIR", help="the same, built for AVX2 and no more")
    add("--peer-portable", type=Path, metavar="DIR", help="the same, built without AVX")
    add("--peer-pascal", type=Path, metavar="DIR", help="the same, which takes a GTX 10 card's code paths")
    add("--peer-flags", type=pair, action="append", default=[], metavar="ROWS=FLAGS", help="another setting to try")
    add("--bin", type=Path, default=Path(__file__).parent.parent / "target/release", metavar="DIR", help="our commands")
    add("--rows", nargs="+", metavar="ROW", help="names or patterns, such as 'cpu-*' (default: all but 'shape-*')")
    add("--list", action="store_true", help="print the rows' names")
    add("--cores", type=positive, metavar="N", help="in place of each row's own number")
    add("--runs", type=positive, default=1, metavar="N", help="take the median of so many")
    add("--wrapper", metavar="COMMAND", help="limits the GPU's memory in our place; {gib} and {cores} are filled in")
    add("--fewer", metavar="COMMAND", help="limits the GPU's processors; {processors} is filled in")
    add("--cgroup", type=Path, metavar="DIR", help="a cgroup in which others may be made, to limit RAM")
    add(
        "--work",
        type=Path,
        metavar="DIR",
        help="holds a model and its artifact meanwhile (default: the temporary folder)",
    )
    add("--json", type=Path, metavar="FILE", help="write the results, after each row")
    add("--svg", type=Path, metavar="FILE", help="draw them")
    add("--show", type=Path, metavar="FILE", help="measure nothing, and take the results from this JSON")
    args = parser.parse_args()
    for name, file in args.model:
        # Only our own commands read the trained model, and they also take a repository's name.
        if name not in MODELS or not (name == TRAINED or Path(file).exists()):
            parser.error(f"--model takes one of {', '.join(MODELS)}, then = and a file that exists, not {name}={file}")
    for pattern in (args.rows or []) + [pattern for pattern, _ in args.peer_flags]:
        if not any(fnmatch(row.name, pattern) for row in ALL_ROWS):
            parser.error(f"no row is named {pattern!r}; --list prints their names")
    for words in [args.wrapper or "", args.fewer or "", *(flags for _, flags in args.peer_flags)]:
        try:
            shlex.split(words)
        except ValueError as error:
            parser.error(f"cannot split {words!r} as a shell would: {error}")
    for folder in filter(None, [args.work, args.json and args.json.parent, args.svg and args.svg.parent]):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    if args.show and (args.json or args.model or args.layers or args.rows):
        parser.error("--show gives the whole of an earlier run; leave out --json, --model, --layers and --rows")
    peers = (args.peer, args.peer_avx2, args.peer_portable, args.peer_pascal)
    if not (args.model or args.show or args.list or any(peers)):
        parser.error("give --peer, or for speculation --model trained=FILE")
    args.rows = args.rows or [row.name for row in ROWS]
    return args


def bandwidth(row: Row, ours: Json, peer_tps: float | None, machine: Json) -> dict[str, float]:
    """The weights that decoding read in a second, over what `doctor` measured. Sequences share their reading."""
    cpu, link = ours["cpu_bytes_per_token"], ours["link_bytes_per_token"]
    parts = {"CPU": (cpu, machine["host"]["read_gbps"])}
    if row.on_gpu:
        card = machine["gpu"][0]
        on_card = ours["decode_bytes_per_token"] - cpu
        parts = {"GPU": (on_card, card["memory_gbps"]), "link": (link, card["link_gbps"])} | parts
    steps = ours["decode_tps"] / row.sequences
    shares = {part: count * steps / (gbps * 1e9) for part, (count, gbps) in parts.items() if count > 0}
    # Only with one device is it known where llama.cpp reads the weights.
    if peer_tps and len(shares) == 1 and row.gpu_gib is None:
        shares["llama.cpp"] = sum(shares.values()) * peer_tps / ours["decode_tps"]
    return shares


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.ours = args, Ours(args.bin, work)
        self.models = ModelFiles({name: Path(file) for name, file in args.model}, work, args.layers)
        folders = {None: args.peer, "avx2": args.peer_avx2, "portable": args.peer_portable, "pascal": args.peer_pascal}
        self.peers = {path: Peer(folder) for path, folder in folders.items() if folder}
        self.all_pinned = cache(self.measure)
        self.peer_runs: dict[tuple[object, ...], list[Json]] = {}

    @cached_property
    def processors(self) -> int:
        """Those of the GPU, if there is one."""
        with on_cores(1):
            return sum(int(card["processors"]) for card in self.ours.measure(1).get("gpu", [])[:1])

    def obstacle(self, row: Row) -> str | None:
        if not self.models.has(row.model):
            return f"no --model {row.model}=FILE was given"
        if row.peer_settings and row.peer not in self.peers:
            return f"no --peer{f'-{row.peer}' if row.peer else ''} was given"
        if row.on_gpu and not self.processors:
            return "there is no GPU"
        if row.ram_gib and not self.args.cgroup:
            return "no --cgroup was given"
        if row.processors and row.processors != self.processors and not self.args.fewer:
            return f"the GPU has {self.processors} processors, and no --fewer was given"
        return None

    def within_ram(self, row: Row, file: Path, bench: Callable[[list[str]], Json], wrapper: list[str]) -> Json:
        if not row.ram_gib:
            return bench(wrapper)
        with LittleRam(self.args.cgroup, row.ram_gib, file) as ram:
            return bench(wrapper + ram.wrapper) | ram.peak()

    def try_peer(self, row: Row, flags: str, wrapper: list[str], runs: int) -> Json:
        """Runs once more, unless this work has failed or has been run so many times."""
        machine = (row.peer, row.gpu_gib, row.ram_gib, row.processors, row.cores)
        key = (self.models.path(row), *machine, row.prompt, row.generate, row.sequences, flags)
        each = self.peer_runs.setdefault(key, [])
        if len(each) < runs and not any("failed" in figures for figures in each):
            try:
                model = self.models.path(row)
                each.append(
                    self.within_ram(row, model, partial(self.peers[row.peer].bench, row, model, flags), wrapper)
                )
            except Failure as failure:
                each[:] = [{"failed": str(failure)}]
        return {"flags": flags} | medians(each)

    def take_turns(self, row: Row, settings: list[str], wrapper: list[str]) -> tuple[Json, list[Json]]:
        """A shared machine's speed drifts, which would favour whichever engine had all of its runs at a good time."""
        ours: list[Json] = []
        tried: list[Json] = []
        while len(ours) < self.args.runs:
            ours.append(self.within_ram(row, self.ours.artifact, partial(self.ours.bench, row), wrapper))
            tried = [self.try_peer(row, flags, wrapper, len(ours)) for flags in settings]
            refused = [peer["flags"] for peer in tried if "failed" in peer and NOT_MAPPED in peer["flags"]]
            tried += [self.try_peer(row, flags.replace(NOT_MAPPED, ""), wrapper, len(ours)) for flags in refused]
        return medians(ours), tried

    def measure(self, row: Row) -> Json:
        settings = [*row.peer_settings]
        if settings:
            more = [flags for pattern, flags in self.args.peer_flags if fnmatch(row.name, pattern)]
            # Left to itself, llama.cpp uses any GPU that it finds.
            settings += more if row.on_gpu else [f"{flags} {CPU_ALONE}" for flags in more]
            if row.on_gpu:
                self.peers[row.peer].check_gpu()
        # A small disk holds only one model and one artifact.
        self.ours.artifact.unlink(missing_ok=True)
        self.ours.compile(row, self.models.path(row))
        words = shlex.split(self.args.wrapper or "") if row.gpu_gib else []
        wrapper = [word.replace("{gib}", str(row.gpu_gib)).replace("{cores}", str(row.cores)) for word in words]
        words = shlex.split(self.args.fewer or "") if row.processors else []
        fewer = [word.replace("{processors}", str(row.processors)) for word in words]
        with leaving_gpu_memory(row.gpu_gib) if row.gpu_gib and not wrapper else nullcontext():
            ours, tried = self.take_turns(row, settings, wrapper + fewer)
        result: Json = {"file": self.models.path(row).name, "cores": row.cores, "ours": ours, "peer": tried}
        if row.text:
            decode = {"ours": ours["decode_tps"], "other": ours["plain_decode_tps"], "goal": row.decode_goal}
            # On a GPU the two replies have other draws, and round differently.
            if not (row.on_gpu or ours["same_reply"]):
                result["failed"] = "the reply with guesses was not the reply without"
            return result | {"is_speculation": True, "decode": decode}
        if row.round_goal:
            if "round_cost" not in ours:
                raise Failure("no round was timed")
            result["round"] = {"guesses": ours["draft_tokens"], "cost": ours["round_cost"], "goal": row.round_goal}
        for phase, goal in (("decode", row.decode_goal), ("prefill", row.prefill_goal)):
            key = f"{phase}_tps"
            result[phase] = {"ours": ours[key], "goal": goal}
            if speeds := [(figures[key], figures["flags"]) for figures in tried if key in figures]:
                result[phase]["other"], result[phase]["flags"] = max(speeds)
        if row.pinned_gib:
            whole = self.all_pinned(
                replace(row, name="", work="", decode_goal=None, prefill_goal=None, pinned_gib=None)
            )
            for phase in report.PHASES:
                result[phase]["other"] = whole[phase]["ours"]
            result["is_pinning"] = True
        if settings and "other" not in result["decode"]:
            result["failed"] = "llama.cpp ran with none of its settings"
        if row.processors:
            # Each processor keeps the large card's share of memory, so decoding says nothing of a small card.
            return {key: value for key, value in result.items() if key != "decode"}
        shares = bandwidth(row, ours, result["decode"].get("other"), self.ours.machine(row.cores))
        return result | {"bandwidth": shares, "enough_bandwidth": row.enough_bandwidth}

    def describe(self) -> Json:
        cpu = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
        machines = self.ours.machines
        cards = {card["name"]: card for machine in machines.values() for card in machine.get("gpu", [])[:1]}
        parts = [
            f"{name} reads {card['memory_gbps']:,.0f} GB/s, link {card['link_gbps']:.1f}"
            for name, card in cards.items()
        ]
        reads = [f"{machine['host']['read_gbps']:.1f} GB/s with {cores} core(s)" for cores, machine in machines.items()]
        parts += [f"{cpu[0] if cpu else 'the CPU'} reads {' and '.join(reads)}"] if reads else []
        disks = [machine["host"]["disk_gbps"] for machine in machines.values() if "disk_gbps" in machine["host"]]
        parts += [f"the disk {disks[0]:.1f}"] if disks else []
        return {"machine": "; ".join(parts), "measured": list(machines.values())}


def ran_any(results: Json) -> bool:
    return any("skipped" not in row for row in results["rows"])


def measure_all(args: argparse.Namespace, work: Path) -> Json:
    # Both engines, and the limit on memory, must mean the same one card.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    bench = Bench(args, work)
    peers = {path or "native": peer.version() for path, peer in bench.peers.items()}
    results: Json = {"version": VERSION, "powerinfer": bench.ours.version(), "llama.cpp": peers, "runs": args.runs}
    results["rows"] = []
    for row in (row for row in ALL_ROWS if any(fnmatch(row.name, pattern) for pattern in args.rows)):
        row = replace(row, cores=args.cores or row.cores)
        try:
            if obstacle := bench.obstacle(row):
                outcome: Json = {"skipped": obstacle}
            else:
                with on_cores(row.cores):
                    outcome = bench.measure(row)
        except Failure as failure:
            outcome = {"failed": str(failure)}
        results["rows"].append({"name": row.name, "work": row.work} | outcome)
        results |= bench.describe()
        if args.json and ran_any(results):
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def read_results(path: Path) -> Json:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise Failure(f"{path} is not JSON ({error}); give a file that --json wrote") from error
    if not isinstance(results, dict) or results.get("version") != VERSION or "rows" not in results:
        raise Failure(f"{path} does not hold results of version {VERSION}; give a file that --json wrote")
    return results


def main() -> int:
    args = arguments()
    if args.list:
        print("\n".join(f"{row.name:<32}{row.work}" for row in ALL_ROWS))
        return 0
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        results = read_results(args.show) if args.show else measure_all(args, Path(work).absolute())
    print(report.table(results))
    if args.svg and ran_any(results):
        args.svg.write_text(report.chart(results), encoding="utf-8")
    return int(any("failed" in row for row in results["rows"]) or not ran_any(results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as problem:
        sys.exit(f"error: {problem}")
