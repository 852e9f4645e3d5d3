"""What tuning on identities adds to a model folder, in side files that its own library ignores."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mmretrieval.cache import read_json
from mmretrieval.errors import UserError, reason
from mmretrieval.models.spec import ModelSpec

FORMAT_VERSION = 1
SETTINGS_FILE, HEAD_FILE = "mmretrieval.json", "mmretrieval_head.npy"

_TOWER_LENGTH, _HEAD_LENGTH = 0.5, math.sqrt(0.75)
"""Of a vector's two parts. The head has three quarters of the say in how alike two pictures are."""


@dataclass(frozen=True, eq=False)
class Additions:
    """In a model that answers text, the head's output follows the tower's own vector, and a text has zeros there.

    So the head decides how alike two pictures are, and has no effect on the order in which a text ranks them.
    """

    head: np.ndarray | None = None
    """float32 [width, the tower's dimension + 1]: a linear layer on the picture's unit vector, with its bias last."""
    answers_text: bool = True
    threshold: float | None = None
    """The cosine from which two pictures show the same identity."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / SETTINGS_FILE).exists():
            return cls()
        try:
            fields = read_json(folder / SETTINGS_FILE)
            if fields["format_version"] > FORMAT_VERSION:
                raise UserError(f"The model {folder} was saved by a newer mmretrieval; upgrade this one.")
            head = np.load(folder / HEAD_FILE) if fields["head"] else None
            return cls(head, fields["answers_text"], fields["threshold"])
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"The side files of {folder} are damaged ({reason(error)}); copy it again.") from error

    def write(self, folder: Path) -> None:
        fields = {"head": self.head is not None, "answers_text": self.answers_text, "threshold": self.threshold}
        if self.head is not None:
            np.save(folder / HEAD_FILE, self.head)
        if self.head is not None or self.threshold is not None or not self.answers_text:
            (folder / SETTINGS_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2))

    def finish_spec(self, spec: ModelSpec) -> ModelSpec:
        spec = replace(spec, answers_text=self.answers_text)
        if self.head is None:
            return spec
        dimension = len(self.head) + self.answers_text * spec.dimension
        return replace(spec, dimension=dimension, logit_scale=spec.logit_scale / _TOWER_LENGTH)

    def finish_images(self, vectors: np.ndarray) -> np.ndarray:
        """The picture tower's unit vectors to the model's."""
        if self.head is None:
            return vectors
        # Not a matrix product, whose threads would fight the engine's and whose rounding depends on the batch.
        projected = np.einsum("nd,wd->nw", vectors, self.head[:, :-1]) + self.head[:, -1]
        projected /= np.linalg.norm(projected, axis=1, keepdims=True).clip(min=1e-12)
        return np.hstack([_TOWER_LENGTH * vectors, _HEAD_LENGTH * projected]) if self.answers_text else projected

    def finish_texts(self, vectors: np.ndarray) -> np.ndarray:
        return vectors if self.head is None else np.pad(vectors, [(0, 0), (0, len(self.head))])
