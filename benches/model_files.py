"""Finds each row's model: the file that the user gave, or else one that is written for it."""

import sys
from pathlib import Path

from engines import complaint, run
from rows import Row
from shapes import SHAPES

# It runs as a command, so that the rest of the benchmark needs no package.
WRITER = Path(__file__).with_name("write_model.py")


class ModelFiles:
    def __init__(self, given: dict[str, Path], work: Path, most_layers: int | None) -> None:
        self.given = {name: path.absolute() if path.exists() else path for name, path in given.items()}
        self.work = work
        self.most_layers = most_layers

    def has(self, name: str) -> bool:
        return name in self.given or name in SHAPES

    def path(self, row: Row) -> Path:
        """A written file lasts until another is needed. Its name, which the results show, says what it is."""
        if row.model in self.given:
            return self.given[row.model]
        whole = SHAPES[row.model].layers
        layers = min(row.layers or whole, self.most_layers or whole)
        parts = [row.model, row.layer_type, f"{layers}-layers" if layers < whole else None]
        path = self.work / "-".join(filter(None, [*parts, "mtp" if row.round_goal else None, "random.gguf"]))
        if not path.exists():
            for earlier in self.work.glob("*-random.gguf"):
                earlier.unlink()
            kind = ["--type", row.layer_type] if row.layer_type else []
            kind += ["--mtp"] if row.round_goal else []
            done = run([sys.executable, WRITER, row.model, path, "--layers", layers, *kind])
            if done.returncode != 0:
                raise complaint(done)
        return path
