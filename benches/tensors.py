"""Describes a tensor of a benchmark's file: its name, its shape, and how large its random values are."""

from dataclasses import dataclass
from enum import Enum, auto

# What a block adds to the residual stream, whose embedding has an RMS of 1. It is small, so that the token still
# decides the routing in the last layer, and a random block cannot draw all tokens to the same few experts.
BRANCH_GAIN = 0.15


class Role(Enum):
    MATRIX = auto()
    EMBEDDING = auto()
    GRAMS = auto()
    # These two stay F32 in every quant.
    ROUTER = auto()
    FLOATS = auto()


@dataclass(frozen=True)
class Tensor:
    name: str
    # As numpy has it, with a row's width last.
    shape: tuple[int, ...]
    role: Role
    deviation: float
    # One for all, or one for each column. Only floats have any.
    mean: float | tuple[float, ...] = 0.0


def matrix(name: str, *shape: int, gain: float = 1.0) -> Tensor:
    """Its product's RMS is `gain` times its input's."""
    return Tensor(f"{name}.weight", shape, Role.MATRIX, gain * shape[-1] ** -0.5)


def floats(name: str, *shape: int, mean: float = 0.0, deviation: float = 0.02) -> Tensor:
    return Tensor(name, shape, Role.FLOATS, deviation, mean)


def norm(name: str, width: int, gain: float = 1.0) -> Tensor:
    return floats(f"{name}.weight", width, mean=gain, deviation=gain / 20)
