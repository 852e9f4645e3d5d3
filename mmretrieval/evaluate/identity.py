"""Telling identities apart: products, people, or whatever a label names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmretrieval.data.pictures import PictureLike
from mmretrieval.data.sample import Sample, Skips, as_text
from mmretrieval.data.sources import Source, read_samples, with_labels
from mmretrieval.data.tables import read_rows
from mmretrieval.encode.model import ModelLike, load_model
from mmretrieval.errors import UserError
from mmretrieval.evaluate.metrics import FOLDS, identity_scores, verification_scores
from mmretrieval.files import StrPath
from mmretrieval.models import DEFAULT_MODEL

_PAIR_COLUMNS = ("first", "second", "same")
_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes", "same"), True)
_ANSWERS |= dict.fromkeys(("0", "0.0", "false", "no", "different"), False)


@dataclass(frozen=True)
class Verification:
    same: bool
    score: float
    """The cosine between the two pictures."""
    threshold: float


def evaluate_identity(
    source: Source,
    *,
    label_field: str | None = None,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    int8: bool = False,
) -> dict[str, float]:
    """`precision@1`, `map@r` and `recall@K`, with each labelled picture as a query for all the others."""
    skips = Skips()
    samples = with_labels(read_samples(source, skips), skips, label_field)
    require_identities(samples, "source")
    kept, vectors = load_model(model, device=device, exact=exact, int8=int8).encode_samples(samples, skips)
    require_identities(kept, "readable part of the source")
    return identity_scores(vectors, identities_of(kept))


def evaluate_verification(
    source: Source,
    pairs: StrPath,
    *,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    int8: bool = False,
) -> dict[str, float]:
    """`accuracy`, `auc` and `tar@far=F`. The table `pairs` has the columns first, second and same."""
    skips = Skips()
    listed = _read_pairs(pairs, read_samples(source, skips))
    samples = list({sample.path: sample for *both, _ in listed for sample in both}.values())
    kept, vectors = load_model(model, device=device, exact=exact, int8=int8).encode_samples(samples, skips)
    vector = {sample.path: row for sample, row in zip(kept, vectors, strict=True)}
    usable = [(a.path, b.path, same) for a, b, same in listed if a.path in vector and b.path in vector]
    answers = np.array([same for *_, same in usable], dtype=bool)
    if len(answers) < FOLDS or answers.all() or not answers.any():
        raise UserError(f"{pairs} needs at least {FOLDS} readable pairs, some the same and some different; add more.")
    return verification_scores(np.array([vector[a] @ vector[b] for a, b, _ in usable]), answers)


def verify(
    first: PictureLike, second: PictureLike, *, model: ModelLike, device: str | None = None, exact: bool = False
) -> Verification:
    """Whether two pictures show the same identity, by the threshold that training stored with the model."""
    loaded = load_model(model, device="cpu" if device in (None, "auto") else device, exact=exact)
    threshold = loaded.checkpoint.additions.threshold
    if threshold is None:
        raise UserError(
            f"The model {loaded.name} has no threshold for telling same from different; "
            "train one on labelled pictures, with --config triplet-faces or triplet-products."
        )
    score = min(1.0, float(np.dot(*loaded.encode_images([first, second]))))
    return Verification(score >= threshold, score, threshold)


def identities_of(samples: Sequence[Sample]) -> np.ndarray:
    """[n]: the labels as numbers from 0."""
    numbers: dict[str | None, int] = {}
    return np.array([numbers.setdefault(sample.label, len(numbers)) for sample in samples])


def require_identities(samples: Sequence[Sample], what: str) -> None:
    sizes = np.bincount(identities_of(samples))
    if len(sizes) < 2:
        raise UserError(f"The {what} has only one identity, {samples[0].label!r}; add pictures with other labels.")
    if sizes.max() < 2:
        raise UserError(f"No identity has more than one picture in the {what}; add more pictures of each.")


def _read_pairs(table: StrPath, samples: Sequence[Sample]) -> list[tuple[Sample, Sample, bool]]:
    """A picture is named by its path or by any ending of that, with or without its extension."""
    named: dict[str, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        *folders, name = sample.path.replace("\\", "/").split("/")
        for start in range(len(folders) + 1):
            for last in (name, sample.key):
                named["/".join([*folders[start:], last])][sample.path] = sample

    def find(name: str) -> Sample:
        match list(named.get(name.replace("\\", "/").removeprefix("./"), {}).values()):
            case [sample]:
                return sample
            case [one, other, *_]:
                raise UserError(f"In {table}, {name!r} could be {one.path} or {other.path}; give more of its path.")
        raise UserError(f"{table} names the picture {name!r}, which the source does not have; check both.")

    pairs = []
    for number, row in enumerate(read_rows(table, _PAIR_COLUMNS), 1):
        first, second, same = (as_text(row.get(column)) for column in _PAIR_COLUMNS)
        if not (first and second and same.lower() in _ANSWERS):
            raise UserError(
                f"Row {number} of {table} is no pair: {first!r}, {second!r}, {same!r}; "
                "fill in first, second, and same with 1 or 0."
            )
        pairs.append((find(first), find(second), _ANSWERS[same.lower()]))
    return pairs
