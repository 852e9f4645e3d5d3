"""Towers that end with what tuning has added to their model."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from mmretrieval.encode.towers import ImageTower, TextTower
from mmretrieval.errors import UserError
from mmretrieval.models.additions import Additions


def finished_images(tower: ImageTower, additions: Additions) -> ImageTower:
    return tower if additions.head is None else cast(ImageTower, _Finished(tower, additions.finish_images))


def finished_texts(load: Callable[[], TextTower], additions: Additions) -> TextTower:
    if not additions.answers_text:
        return _Refusal()
    return load() if additions.head is None else cast(TextTower, _Finished(load(), additions.finish_texts))


class _Finished:
    def __init__(self, tower: Any, finish: Callable[[np.ndarray], np.ndarray]) -> None:
        self._tower, self._finish = tower, finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tower, name)

    def __call__(self, inputs: Any) -> np.ndarray:
        return self._finish(self._tower(inputs))


class _Refusal:
    batch_size = 1 << 30

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "This model was tuned to compare pictures and no longer understands text; "
            "search it by picture, or for text and labels use a model that was tuned with keep_text = true."
        )

    tokenize = __call__
