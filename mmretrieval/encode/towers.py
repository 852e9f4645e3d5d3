"""What an engine provides for each of a model's two towers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class ImageTower(Protocol):
    batch_size: int
    """The number of pictures a call that keeps the hardware busy."""
    workers: int
    """The number of calls at once that does."""
    decode_at_least: int | None
    """The shorter side to which a large picture may shrink while it is decoded. None: decode it whole."""

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """n pictures, uint8 [height, width, 3], to float32 unit vectors [n, dimension]. Any thread may call it."""


class TextTower(Protocol):
    batch_size: int

    def tokenize(self, texts: Sequence[str]) -> np.ndarray:
        """int64 [n, context_length]."""

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """Rows of `tokenize` to float32 unit vectors [n, dimension]. Any thread may call it."""
