"""Zero-shot classification from a list of labels or prompts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples
from mmretrieval.encode.model import ModelLike, load_model
from mmretrieval.encode.prompts import encode_labels, make_prompts
from mmretrieval.errors import UserError
from mmretrieval.models.names import DEFAULT_MODEL

if TYPE_CHECKING:
    from mmretrieval.data.pictures import PictureLike


@dataclass(frozen=True)
class Guess:
    label: str
    score: float
    """The probability, among the given labels."""
    cosine: float


@dataclass(frozen=True)
class Classification(Guess):
    """A picture's best guess."""

    path: str
    runners_up: list[Guess]


class Classifier:
    """A list of labels, encoded once for any number of pictures."""

    def __init__(
        self, labels: Sequence[str], *, templates: Sequence[str] | None = None, model: ModelLike = DEFAULT_MODEL
    ) -> None:
        # A label given twice would split its probability.
        self.labels = labels if isinstance(labels, str) else list(dict.fromkeys(labels))
        self.model = load_model(model)
        self._classes = encode_labels(self.model, self.labels, templates)

    def predict(self, pictures: "Iterable[PictureLike]", top: int = 3) -> list[list[Guess]]:
        """For each picture, its likeliest labels, best first."""
        return [self.rank(vector, top) for vector in self.model.encode_images(pictures)]

    def rank(self, vector: np.ndarray, top: int) -> list[Guess]:
        """The likeliest labels for a picture's unit vector [dimension]."""
        if top < 1:
            raise UserError(f"Cannot return {top} labels for a picture; ask for at least one.")
        # einsum stays on one thread, where a BLAS product would fight the picture workers for the cores.
        cosines = np.einsum("ld,d->l", self._classes, vector)
        weights = np.exp(self.model.spec.logit_scale * (cosines - cosines.max()), dtype=np.float64)
        probabilities = weights / weights.sum()
        best = np.argsort(-cosines, kind="stable")[:top]
        return [Guess(self.labels[label], float(probabilities[label]), float(cosines[label])) for label in best]


def classify(
    source: Source,
    labels: Sequence[str],
    *,
    templates: Sequence[str] | None = None,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    top: int = 3,
    skips: Skips | None = None,
) -> list[Classification]:
    """One row for each readable picture in the source. The others are recorded in `skips`."""
    skips = skips or Skips()
    samples = read_samples(source, skips)
    make_prompts(labels, templates)  # A mistake in them should not cost a model's download.
    classifier = Classifier(labels, templates=templates, model=load_model(model, device=device, exact=exact))
    rows = []
    for sample, vector in classifier.model.stream_samples(samples, skips):
        best, *others = classifier.rank(vector, top)
        rows.append(Classification(best.label, best.score, best.cosine, sample.path, others))
    skips.finish(len(rows))
    return rows
