"""Makes a machine smaller for the programs that are timed: fewer cores, less RAM, and less memory on its first GPU."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self


class Failure(Exception):
    """Why a row or a setting has no figures."""


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Keeps this process, and those that it starts, to one thread of each of so many cores."""
    allowed = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {Path(siblings.format(cpu)).read_text(): cpu for cpu in sorted(allowed, reverse=True)}
    if len(cores) < count:
        raise Failure(f"it needs {count} cores, and this machine has {len(cores)}; give --cores")
    os.sched_setaffinity(0, sorted(cores.values())[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class LittleRam:
    """A cgroup for one run, which counts the file cache too. It ends a program that needs more."""

    def __init__(self, parent: Path, gib: float, file: Path) -> None:
        self.folder, self.limit, self.file = parent / f"powerinfer-bench-{os.getpid()}", int(gib * 2**30), file
        self.wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def __enter__(self) -> Self:
        # What is cached already would be charged to whoever read it first.
        with self.file.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            self.folder.mkdir()
        except OSError as error:
            raise Failure(f"cannot make the cgroup {self.folder}: {error.strerror}") from error
        limits = {"memory.max": self.limit, "memory.limit_in_bytes": self.limit}
        if not self.files(*limits):
            self.folder.rmdir()
            raise Failure(f"{self.folder.parent} is no cgroup that can limit its children's memory")
        limits |= {"memory.swap.max": 0, "memory.memsw.limit_in_bytes": self.limit}
        for path in self.files(*limits):
            path.write_text(str(limits[path.name]))
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.rmdir()

    def files(self, *names: str) -> list[Path]:
        """The two versions of cgroups have other names for the same things."""
        return [path for name in names if (path := self.folder / name).exists()]

    def peak(self) -> dict[str, int]:
        found = self.files("memory.peak", "memory.max_usage_in_bytes")
        return {"peak_ram_bytes": int(found[0].read_text())} if found else {}


class Card:
    """A context on the first GPU, through the driver's own library."""

    def __init__(self) -> None:
        try:
            self.driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise Failure(f"cannot limit the GPU's memory ({error}); give --wrapper") from error
        self.device, context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(self.device), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.device)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        status = getattr(self.driver, function)(*arguments)
        if status != 0:
            raise Failure(f"cannot limit the GPU's memory: {function} gave code {status}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def free_beside_another_context(self) -> int:
        with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            if not (other.stdout and other.stdout.readline()):
                raise Failure("a second process cannot use the GPU; is it in exclusive mode?")
            return self.free_bytes()


@contextmanager
def leaving_gpu_memory(gib: float) -> Iterator[None]:
    """Holds all of the GPU's memory but this much and one context, whose size depends on the card."""
    card = Card()
    try:
        excess = card.free_beside_another_context() - int(gib * 2**30)
        if excess < 0:
            raise Failure(f"the GPU has less than {gib} GiB free")
        card.call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(max(excess, 1)))
        yield
    finally:
        # This is the context's only user, so its memory goes with it.
        card.call("cuDevicePrimaryCtxRelease_v2", card.device)


if __name__ == "__main__":
    # The other process of `free_beside_another_context`, which keeps its context until its input closes.
    print(Card().free_bytes(), flush=True)
    sys.stdin.read()
