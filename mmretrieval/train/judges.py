"""How a model is scored, for each kind of pairs."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Location, Sample, Skips
from mmretrieval.data.workers import map_readable_in_workers
from mmretrieval.encode.model import Model
from mmretrieval.evaluate.identity import identities_of, require_identities
from mmretrieval.evaluate.metrics import identity_scores, identity_threshold, retrieval_recalls
from mmretrieval.evaluate.tasks import encode_captioned
from mmretrieval.train.examples import Loader, fixed_example
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.verdicts import pictures_of

_QUERIES, _HITS = 6, 5


@dataclass(frozen=True)
class Verdict:
    scores: dict[str, float]
    merit: float
    """By this the best model is chosen. -1 if the vectors are not finite."""
    queries: list[dict[str, Any]] = field(default_factory=list)
    """A few, the same each time: `text` or `picture`, the first right answer's `rank`, `hits` and which are `right`."""
    threshold: float | None = None
    """For telling whether two pictures show the same identity."""
    step: int = 0


def judge(model: Model, samples: Sequence[Sample], recipe: Recipe, skips: Skips) -> Verdict:
    """Views are judged by labels if the validation pictures have them."""
    if recipe.pairs == "views" and not samples[0].label:
        return _views(model, samples, recipe, skips)
    judges: dict[str | None, Callable[[Model, Sequence[Sample], Skips], Verdict]]
    judges = {"labels": _identities, "views": _identities, "texts": _texts, "verdicts": _verdicts}
    return judges.get(recipe.pairs, _captions)(model, samples, skips)


def _captions(model: Model, samples: Sequence[Sample], skips: Skips) -> Verdict:
    return _retrieval(*encode_captioned(model, samples, skips))


def _texts(model: Model, samples: Sequence[Sample], skips: Skips) -> Verdict:
    """Each caption looks for its picture's others. What becomes of searching pictures is shown, but has no say."""
    kept, images, texts, owners = encode_captioned(model, samples, skips)
    scores, retrieval = identity_scores(texts, owners), _retrieval(kept, images, texts, owners)
    return replace(retrieval, scores=scores | retrieval.scores, merit=_merit(scores["map@r"], texts))


def _retrieval(samples: list[Sample], images: np.ndarray, texts: np.ndarray, owners: np.ndarray) -> Verdict:
    scores, firsts = retrieval_recalls(images, texts, owners), np.unique(owners, return_index=True)[1]
    queries = [
        {"text": samples[row].captions[0], **_hits(images @ texts[firsts[row]], np.arange(len(images)) == row, samples)}
        for row in _drawn(range(len(samples)))
    ]
    return Verdict(scores, _merit(fmean(scores.values()), images, texts), queries)


def _identities(model: Model, samples: Sequence[Sample], skips: Skips) -> Verdict:
    kept, vectors = model.encode_samples(samples, skips)
    require_identities(kept, "readable part of the validation data")
    ids, queries = identities_of(kept), []
    for row in _drawn(np.flatnonzero(np.bincount(ids)[ids] > 1).tolist()):
        others = np.delete(np.arange(len(kept)), row)
        found = _hits(vectors[others] @ vectors[row], ids[others] == ids[row], kept[:row] + kept[row + 1 :])
        queries.append({"picture": kept[row].path, **found})
    scores = identity_scores(vectors, ids)
    return Verdict(scores, _merit(scores["map@r"], vectors), queries, identity_threshold(vectors, ids))


def _views(model: Model, samples: Sequence[Sample], recipe: Recipe, skips: Skips) -> Verdict:
    """Each of a picture's two views looks for the other."""
    loaded = map_readable_in_workers(partial(fixed_example, Loader(recipe, model.spec.preprocess)), samples, skips)
    views = (Image.fromarray(pixels) for _, example in loaded for pixels in example.pixels)
    vectors = np.concatenate([model.encode_images(some) for some in batched(views, 512)])
    scores = identity_scores(vectors, np.arange(len(vectors)) // 2)
    return Verdict(scores, _merit(fmean(scores.values()), vectors))


def _verdicts(model: Model, rows: Sequence[Sample], skips: Skips) -> Verdict:
    paths = dict.fromkeys(path for row in rows for path in pictures_of(row))
    kept, vectors = model.encode_samples([Sample(path, Location(path)) for path in paths], skips)
    places = {sample.path: place for place, sample in enumerate(kept)}
    rows = [row for row in rows if all(path in places for path in pictures_of(row))]
    skips.finish(len(rows))
    words = list(dict.fromkeys(text for row in rows for text in row.captions))
    texts, queries = dict(zip(words, model.encode_texts(words), strict=True)), []
    for row in rows:
        *query, good, bad = (places[path] for path in pictures_of(row))
        asked = {"picture": kept[query[0]].path} if query else {"text": row.captions[0]}
        cosines = vectors[[bad, good]] @ (vectors[query[0]] if query else texts[row.captions[0]])
        queries.append(asked | _hits(cosines, np.array([False, True]), [kept[bad], kept[good]]))
    accuracy = fmean(query["rank"] == 1 for query in queries)
    return Verdict({"triplet_accuracy": accuracy}, _merit(accuracy, vectors), _drawn(queries))


def _merit(score: float, *vectors: np.ndarray) -> float:
    return score if all(np.isfinite(some).all() for some in vectors) else -1.0


def _drawn(choices: Sequence) -> list:
    """The examples are drawn blind, not picked to flatter."""
    return random.Random(0).sample(choices, min(_QUERIES, len(choices)))


def _hits(cosines: np.ndarray, right: np.ndarray, samples: Sequence[Sample]) -> dict[str, Any]:
    order = np.argsort(-cosines, kind="stable")
    top = order[:_HITS]
    return {
        "rank": int(right[order].argmax()) + 1,
        "hits": [samples[row].path for row in top],
        "right": right[top].tolist(),
    }
