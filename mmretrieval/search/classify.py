"""Zero-shot classification from a list of labels or prompts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples
from mmretrieval.encode.model import ModelLike, load_model
from mmretrieval.encode.prompts import encode_labels, make_prompts
from mmretrieval.encode.subjects import load_subjects
from mmretrieval.errors import UserError
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.search.terms import unit_vector

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mmretrieval.data.pictures import PictureLike

MIN_FIT = 2.25
"""About one label in twenty fits a picture this well by chance."""
PICTURES_AT_ONCE = 256

_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Guess:
    label: str
    score: float
    """The probability among the given labels. For several labels a picture: each one's own, over a half if it fits."""
    cosine: float
    fits: bool
    """Whether the picture gets this label."""


@dataclass(frozen=True, slots=True)
class Classification:
    """A picture's best guess, which is all None for "none of these"."""

    path: str
    label: str | None
    score: float | None
    cosine: float | None
    labels: list[str]
    """All that it gets, best first."""
    runners_up: list[Guess]


class Classifier:
    """A list of labels, encoded once for any number of pictures.

    A picture gets the likeliest. With `allow_none` it gets that only if it fits, and with `multi_label` it gets all
    that fit. `min_fit` is on the scale of `Subjects.fit`.
    """

    def __init__(
        self,
        labels: Sequence[str],
        *,
        templates: Sequence[str] | None = None,
        model: ModelLike = DEFAULT_MODEL,
        multi_label: bool = False,
        allow_none: bool = False,
        min_fit: float = MIN_FIT,
    ) -> None:
        # A label given twice would split its probability.
        self.labels = labels if isinstance(labels, str) else list(dict.fromkeys(labels))
        self.model = load_model(model)
        self._multi_label, self._min_fit, judged = multi_label, min_fit, multi_label or allow_none
        self._classes = encode_labels(self.model, self.labels, templates, competing=not judged)
        self._subjects = load_subjects(self.model) if judged else None

    def predict(self, pictures: "Iterable[PictureLike]", top: int = 3) -> list[list[Guess]]:
        """For each picture, its likeliest labels, best first."""
        return self._rank(self.model.encode_images(pictures), top)

    def rank(self, vector: "ArrayLike", top: int) -> list[Guess]:
        """The `top` likeliest labels for a picture's vector [dimension], and any further ones that it gets."""
        return self._rank(unit_vector(vector, self.model.dimension)[None], top)[0]

    def rows(self, paths: Iterable[str], vectors: np.ndarray, top: int) -> list[Classification]:
        """A row for each picture, from its unit vector [n, dimension]."""
        return [_row(path, guesses, top) for path, guesses in zip(paths, self._rank(vectors, top), strict=True)]

    def _rank(self, vectors: np.ndarray, top: int) -> list[list[Guess]]:
        if top < 1:
            raise UserError(f"Cannot return {top} labels for a picture; ask for at least one.")
        step = max(1, _SCORES_AT_ONCE // len(self.labels))
        return [
            row for start in range(0, len(vectors), step) for row in self._guess(vectors[start : start + step], top)
        ]

    def _guess(self, vectors: np.ndarray, top: int) -> list[list[Guess]]:
        # einsum stays on one thread, where a BLAS product would fight the picture workers for the cores.
        cosines = np.einsum("nd,ld->nl", vectors, self._classes, dtype=np.float32)
        margins = (
            self._subjects.fit(vectors, self._classes) - self._min_fit if self._subjects else np.ones_like(cosines)
        )
        if self._multi_label:
            order, fits = np.argsort(-margins, kind="stable"), margins >= 0
            scores = (1 + np.tanh(margins, dtype=np.float64)) / 2
        else:
            order = np.argsort(-cosines, kind="stable")
            fits = (margins >= 0) & (np.arange(len(self.labels)) == order[:, :1])
            weights = np.exp(self.model.spec.logit_scale * (cosines - cosines.max(axis=1)[:, None]), dtype=np.float64)
            scores = weights / weights.sum(axis=1, keepdims=True)
        return [
            [
                Guess(self.labels[n], float(score[n]), float(cosine[n]), bool(fit[n]))
                for n in best[: max(top, fit.sum())]
            ]
            for best, score, cosine, fit in zip(order, scores, cosines, fits, strict=True)
        ]


def classify(
    source: Source,
    labels: Sequence[str],
    *,
    templates: Sequence[str] | None = None,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    top: int = 3,
    multi_label: bool = False,
    allow_none: bool = False,
    min_fit: float = MIN_FIT,
    skips: Skips | None = None,
) -> list[Classification]:
    """One row for each readable picture in the source. The others are recorded in `skips`."""
    skips = skips or Skips()
    samples = read_samples(source, skips)
    make_prompts(labels, templates, competing=not (multi_label or allow_none))  # A mistake should not cost a download.
    model = load_model(model, device=device, exact=exact)
    classifier = Classifier(
        labels, templates=templates, model=model, multi_label=multi_label, allow_none=allow_none, min_fit=min_fit
    )
    rows = []
    for batch in batched(model.stream_samples(samples, skips), PICTURES_AT_ONCE):
        rows += classifier.rows((sample.path for sample, _ in batch), np.stack([vector for _, vector in batch]), top)
    skips.finish(len(rows))
    return rows


def _row(path: str, guesses: list[Guess], top: int) -> Classification:
    best, labels = guesses[0], [guess.label for guess in guesses if guess.fits]
    if labels:
        return Classification(path, best.label, best.score, best.cosine, labels, guesses[1:top])
    return Classification(path, None, None, None, labels, guesses[:top])
