"""A tower as plain arrays: the one form that every supported model is brought into."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Activation = Literal["quick_gelu", "gelu", "gelu_tanh"]


class UnsupportedError(Exception):
    """The tower is not of a kind that the engine can express."""


@dataclass(frozen=True)
class Linear:
    """`x @ weight + bias`, with weight [inputs, outputs]."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Norm:
    scale: np.ndarray
    shift: np.ndarray
    epsilon: float


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer block."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Tower:
    """What follows the embedding of patches or tokens."""

    positions: np.ndarray
    """[length, width]"""
    blocks: list[Block]
    heads: int
    activation: Activation
    pool: Literal["first", "last", "mean", "probe"]
    """Which token stands for the input. `mean` leaves out the class token. With `probe`, the last block is SigLIP's
    pooling head: its query is a constant, held in the bias, and it has no skip connection around its attention."""
    final_norm: Norm | None
    head: Linear
    causal: bool = False
    first_norm: Norm | None = None
    norm_before_mean: bool = False

    @property
    def width(self) -> int:
        return self.positions.shape[1]


@dataclass(frozen=True)
class Patches:
    size: int
    projection: Linear
    """From a patch's normalised pixels, in the order (row, column, channel)."""
    class_token: np.ndarray | None


def identity(width: int) -> Linear:
    return Linear(np.eye(width, dtype=np.float32), np.zeros(width, np.float32))
