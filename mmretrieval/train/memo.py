"""What a picture tower's frozen blocks make of a picture, computed once."""

import sqlite3
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmretrieval.cache import GIB
from mmretrieval.data.storage import digest_of
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.tuning import towers_of

LIMIT = 4 * GIB


def frozen_depth(encoder: DualEncoder) -> int:
    """How many blocks can be skipped for a known picture. Never the last, which may put out something else."""
    tower = towers_of(encoder)[0]
    frozen = takewhile(lambda block: not any(weight.requires_grad for weight in block.parameters()), tower.blocks[:-1])
    return len(list(frozen)) if tower.is_plain_vit else 0


class Memo:
    """On disk, and a transaction a call, so that a resumed run reads the very values that an unbroken one has."""

    def __init__(self, file: Path, depth: int) -> None:
        self._file, self._depth = file, depth
        self._db = sqlite3.connect(file, check_same_thread=False)
        self._db.executescript(
            "PRAGMA page_size = 65536; CREATE TABLE IF NOT EXISTS outputs (pixels BLOB PRIMARY KEY, hidden BLOB)"
        )

    def close(self) -> None:
        self._db.close()

    def attach(self, encoder: DualEncoder) -> None:
        """Every encoder that is attached must have the same frozen blocks."""
        first, *others = blocks = towers_of(encoder)[0].blocks[: self._depth]
        forwards, encode_pixels = [block.forward for block in blocks], encoder.encode_pixels
        keys: list[bytes] = []

        def noting_keys(pixels: Tensor) -> Tensor:
            keys[:] = [digest_of(picture.tobytes()) for picture in pixels.numpy()]
            return encode_pixels(pixels)

        def all_frozen(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            def compute(rows: Tensor) -> Tensor:
                for forward in forwards:
                    rows = forward(rows, *arguments, **options)
                return rows

            return self._recall(keys, hidden, compute)

        encoder.encode_pixels = noting_keys  # type: ignore[method-assign]
        first.forward = all_frozen
        for block in others:
            block.forward = lambda hidden, *_, **__: hidden

    def _recall(self, keys: list[bytes], inputs: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Outputs have the inputs' shape [pictures, tokens, width]."""
        outputs, missing = torch.empty(inputs.shape), []
        for row, key in enumerate(keys):
            if found := self._db.execute("SELECT hidden FROM outputs WHERE pixels = ?", [key]).fetchone():
                outputs[row].numpy().data.cast("B")[:] = found[0]
            else:
                missing.append(row)
        if missing:
            outputs[missing] = compute(inputs[missing]).float()
            if self._file.stat().st_size < LIMIT:
                with self._db:
                    rows = ((keys[row], outputs[row].numpy().data) for row in missing)
                    self._db.executemany("INSERT OR IGNORE INTO outputs VALUES (?, ?)", rows)
        return outputs
