"""Runs PowerInfer and llama.cpp on one row, and gives what each measured."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from confine import Failure
from rows import Row

Json = dict[str, Any]
PROMPTS = Path(__file__).parent / "prompts"
KEPT_VARIABLES = ("POWERINFER_CACHE", "POWERINFER_LLVM")


def run(command: Sequence[object], **variables: str) -> subprocess.CompletedProcess[str]:
    """Either engine takes settings from variables, which would make the figures other than they say."""
    words = list(map(str, command))
    print("+", shlex.join(words), file=sys.stderr)
    is_setting = {name: name.startswith(("POWERINFER_", "LLAMA_ARG_")) for name in os.environ}
    kept = {name: value for name, value in os.environ.items() if name in KEPT_VARIABLES or not is_setting[name]}
    try:
        return subprocess.run(
            words, env=kept | variables, capture_output=True, errors="replace", text=True, check=False
        )
    except OSError as error:
        raise Failure(f"cannot run {words[0]}: {error.strerror}") from error


def complaint(done: subprocess.CompletedProcess[str]) -> Failure:
    lines = done.stderr.strip().splitlines() or ["no message"]
    errors = [line for line in lines if "error" in line.lower()]
    return Failure(f"status {done.returncode}: {(errors[0] if errors else lines[-1]).strip()[:300]}")


def last_json(done: subprocess.CompletedProcess[str]) -> Json:
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode != 0 or not lines:
        raise complaint(done)
    return dict(json.loads(lines[-1]))


def medians(each: list[Json]) -> Json:
    """A claim holds only if it held in every run. Counts and text are the first run's."""
    columns = {key: [figures[key] for figures in each] for key in each[0]}
    numbers = {key: statistics.median(values) for key, values in columns.items() if isinstance(values[0], float)}
    return each[0] | numbers | {key: all(values) for key, values in columns.items() if isinstance(values[0], bool)}


def size(gib: float) -> str:
    return f"{int(gib * 1024)}MiB"


def ram_flag(row: Row) -> list[str]:
    return ["--ram", size(row.ram_gib)] if row.ram_gib else []


class Ours:
    def __init__(self, folder: Path, work: Path) -> None:
        self.folder, self.work, self.artifact = folder, work, work / "model.pinfer"
        self.machines: dict[int, Json] = {}

    def version(self) -> str:
        return run([self.folder / "powerinfer", "--version"]).stdout.strip()

    def measure(self, cores: int) -> Json:
        """What `doctor` measures with the cores that this process is kept to."""
        file = self.work / f"machine{cores}.toml"
        # Its own cache keeps these figures, for only some of the cores, from `--target auto`.
        done = run([self.folder / "powerinfer", "doctor", "--save", file], POWERINFER_CACHE=str(self.work))
        if not file.exists():
            raise complaint(done)
        return tomllib.loads(file.read_text())

    def machine(self, cores: int) -> Json:
        if cores not in self.machines:
            self.machines[cores] = self.measure(cores)
        return self.machines[cores]

    def compile(self, row: Row, model: Path) -> None:
        machine = self.machine(row.cores)
        tables = [("[host]", machine["host"] | ({"pinned": size(row.pinned_gib)} if row.pinned_gib else {}))]
        if row.on_gpu:
            # The limit on the card is not exact, so a little of it is left alone.
            memory = row.gpu_gib and size(row.gpu_gib - 56 / 1024)
            limits = {"memory": memory, "architecture": row.architecture, "processors": row.processors}
            tables.append(("[[gpu]]", machine["gpu"][0] | {key: value for key, value in limits.items() if value}))
        target = self.work / "target.toml"
        with target.open("w") as file:
            for heading, table in tables:
                print(heading, *(f"{key} = {json.dumps(value)}" for key, value in table.items()), sep="\n", file=file)
        flags = ["--target", target, "--ctx", row.context, "--json", "-o", self.artifact, *row.compile_flags]
        # Like llama.cpp, it leaves room for the sequences that run.
        flags += ["--parallel", row.sequences, *ram_flag(row)]
        done = run([self.folder / "powerinfer-compile", model, *flags])
        if done.returncode != 0:
            raise complaint(done)
        if row.on_gpu and row.gpu_gib is None and not row.text and json.loads(done.stdout)["hot_fraction"] < 1:
            raise Failure("the model does not fit on this GPU")

    def bench(self, row: Row, wrapper: list[str]) -> Json:
        work = ["--text", PROMPTS / row.text] if row.text else ["--prompt", row.prompt, "--parallel", row.sequences]
        flags = [*work, "--generate", row.generate, "--threads", row.cores, "--json", *row.bench_flags]
        command = [*wrapper, self.folder / "powerinfer", "bench", self.artifact, *flags, *ram_flag(row)]
        variables = {"POWERINFER_CPU": row.cpu_path, "POWERINFER_PIN_LIMIT": row.pinned_gib and size(row.pinned_gib)}
        return last_json(run(command, **{name: value for name, value in variables.items() if value}))


class Peer:
    def __init__(self, folder: Path) -> None:
        found = [path for place in (folder, folder / "bin") if (path := place / "llama-batched-bench").is_file()]
        if not found:
            raise Failure(f"there is no llama-batched-bench in {folder} or its bin")
        self.program = found[0].absolute()
        libraries = [str(self.program.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.variables = {"LD_LIBRARY_PATH": ":".join(libraries)}

    def version(self) -> str:
        done = run([self.program, "--version"], **self.variables)
        return next((line for line in (done.stdout + done.stderr).splitlines() if line.startswith("version")), "")

    def check_gpu(self) -> None:
        """Without one it would run on the CPU, and say so only in its log."""
        done = run([self.program, "--list-devices"], **self.variables)
        if "CUDA0:" not in done.stdout + done.stderr:
            raise Failure("this llama.cpp finds no CUDA device; give --peer one that was built with CUDA")

    def bench(self, row: Row, model: Path, setting: str, wrapper: list[str]) -> Json:
        # The first of the two passes is its warm-up, on other tokens. With few processors or little RAM, a short one does.
        passes = f"{min(row.prompt, 512) if row.processors or row.ram_gib else row.prompt},{row.prompt}"
        work = ["-c", row.context, "-npp", passes, "-ntg", row.generate, "-npl", row.sequences]
        flags = [*work, "-t", row.cores, "-fit", "off", "--output-format", "jsonl", *shlex.split(setting)]
        done = run([*wrapper, self.program, "-m", model, *flags], **self.variables)
        if done.returncode == 0 and "{" not in done.stdout:
            raise Failure("it timed nothing, as when the work does not fit its context")
        figures = last_json(done)
        wanted = {"pp": row.prompt, "tg": row.generate, "pl": row.sequences, "n_threads": row.cores}
        if changed := [
            f"{key} is {figures[key]}, not {count}" for key, count in wanted.items() if figures[key] != count
        ]:
            raise Failure(f"it did other work than the row's: {'; '.join(changed)}")
        return {"decode_tps": float(figures["speed_tg"]), "prefill_tps": float(figures["speed_pp"])}
