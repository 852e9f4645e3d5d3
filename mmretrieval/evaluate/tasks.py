"""Evaluating a model on a source, by CLIP_benchmark's protocol.

The int8 engine is used only on request. Its vectors are as good, but they flip near-ties, which moves a score on a
thousand pictures by about half a point: enough to blur a comparison with a published figure.
"""

import logging
from collections.abc import Sequence

import numpy as np

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import Source, read_samples, with_captions, with_labels
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.encode.prompts import encode_labels
from mmretrieval.errors import UserError
from mmretrieval.evaluate.metrics import classification_scores, retrieval_recalls
from mmretrieval.models import DEFAULT_MODEL

log = logging.getLogger(__name__)


def evaluate_retrieval(
    source: Source,
    *,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    int8: bool = False,
) -> dict[str, float]:
    """`image_retrieval_recall@K` (text to picture) and `text_retrieval_recall@K`, for K = 1, 5 and 10."""
    skips = Skips()
    samples = with_captions(read_samples(source, skips), skips)
    _, images, texts, owners = encode_captioned(
        load_model(model, device=device, exact=exact, int8=int8), samples, skips
    )
    return retrieval_recalls(images, texts, owners)


def encode_captioned(
    model: Model, samples: Sequence[Sample], skips: Skips
) -> tuple[list[Sample], np.ndarray, np.ndarray, np.ndarray]:
    """The readable samples, their pictures' vectors, all their captions' vectors, and each caption's picture."""
    kept, images = model.encode_samples(samples, skips)
    texts = model.encode_texts(caption for sample in kept for caption in sample.captions)
    return kept, images, texts, np.repeat(np.arange(len(kept)), [len(sample.captions) for sample in kept])


def evaluate_zeroshot(
    source: Source,
    labels: Sequence[str],
    *,
    templates: Sequence[str] | None = None,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    int8: bool = False,
) -> dict[str, float]:
    """`acc1`, `acc5` and `mean_per_class_recall`. A sample's label is one of `labels`, or a position in it from 0."""
    skips = Skips()
    samples = with_labels(read_samples(source, skips), skips)
    return zeroshot_scores(load_model(model, device=device, exact=exact, int8=int8), samples, labels, templates, skips)


def zeroshot_scores(
    model: Model, samples: Sequence[Sample], labels: Sequence[str], templates: Sequence[str] | None, skips: Skips
) -> dict[str, float]:
    positions = _positions({str(sample.label) for sample in samples}, labels)
    classes = encode_labels(model, labels, templates)
    kept, images = model.encode_samples(samples, skips)
    return classification_scores(images, classes, np.array([positions[str(sample.label)] for sample in kept]))


def _positions(used: set[str], labels: Sequence[str]) -> dict[str, int]:
    """Where in `labels` each of the source's labels is: by name if all are there, and otherwise by number."""

    def plain(label: str) -> str:
        return label.replace("_", " ").casefold()

    for spell in (str, plain):
        by_name = {spell(label): position for position, label in enumerate(labels)}
        unknown = sorted(label for label in used if spell(label) not in by_name)
        if not unknown:
            return {label: by_name[spell(label)] for label in used}
    if not all(label.isdecimal() for label in used):
        raise UserError(f"The source has the label {unknown[0]!r}, which is not in the list of labels; add it there.")
    if (highest := max(map(int, used))) >= len(labels):
        raise UserError(
            f"The source has class {highest}, but the labels name classes 0 to {len(labels) - 1}; add the rest."
        )
    log.info("The source's classes are numbers: 0 is %r, and %d is %r.", labels[0], highest, labels[highest])
    return {label: int(label) for label in used}
