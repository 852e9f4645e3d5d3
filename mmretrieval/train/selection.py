"""Which of a source's samples a recipe can use, and which of those are held out."""

import random
from collections.abc import Sequence
from dataclasses import replace

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.shard_lists import QuietSkips
from mmretrieval.data.sources import with_captions, with_labels
from mmretrieval.data.split import hold_out
from mmretrieval.errors import UserError
from mmretrieval.evaluate.identity import require_identities
from mmretrieval.train.corpus import Corpus
from mmretrieval.train.identities import hold_out_identities
from mmretrieval.train.recipe import Recipe, load_recipe
from mmretrieval.train.verdicts import holds_verdicts, read_verdicts

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000
_MIN_HELD_OUT = 8


def with_pairs(recipe: Recipe, parts: Sequence[str]) -> Recipe:
    """A recipe that names no kind of pairs takes the kind that the data has."""
    if recipe.pairs:
        return recipe
    if holds_verdicts(parts[0]):
        return load_recipe(recipe, pairs="verdicts")
    if recipe.loss == "triplet" and not recipe.label_field:
        known = Corpus.open(parts, QuietSkips()).known
        if any(sample.captions for sample in known) and not any(sample.label for sample in known):
            return load_recipe(recipe, pairs="captions")
    return load_recipe(recipe, pairs="labels" if recipe.loss == "triplet" or recipe.label_field else "captions")


def training_corpus(parts: Sequence[str], recipe: Recipe, skips: Skips, *, whole: bool = False) -> Corpus:
    if recipe.pairs == "verdicts":
        return Corpus.of([row for part in parts for row in read_verdicts(part, skips)])
    corpus = Corpus.open(parts, skips, whole=whole or recipe.pairs == "labels")
    if recipe.pairs == "labels":
        return Corpus.of(_labelled(corpus.known, recipe, "training data", skips))
    if recipe.pairs == "views":
        return corpus
    if any(sample.label for sample in corpus.known) and not any(sample.captions for sample in corpus.known):
        raise UserError("This needs captions, and the pictures have only labels; add captions, or --loss triplet.")
    usable = with_captions(list(corpus.known), skips)
    if recipe.pairs == "texts" and not any(len(sample.captions) > 1 for sample in usable):
        raise UserError("Matching texts needs pictures with several captions, and each has only one; add more.")
    return corpus.keeping(usable)


def validation_samples(parts: Sequence[str], recipe: Recipe, skips: Skips) -> Sequence[Sample]:
    if recipe.pairs not in ("labels", "views"):
        return training_corpus(parts, recipe, skips, whole=True).known
    samples = Corpus.open(parts, skips, whole=True).known
    if recipe.pairs == "views" and not any(sample.labelled_by(recipe.label_field).label for sample in samples):
        return samples
    return _labelled(samples, recipe, "validation data", skips)


def held_out_part(samples: Sequence[Sample], recipe: Recipe, skips: Skips) -> Sequence[Sample]:
    if recipe.pairs == "labels":
        return hold_out_identities(samples, HELD_OUT_SHARE, MAX_HELD_OUT, recipe.seed)
    pool = random.Random(recipe.seed).sample(samples, min(len(samples), round(MAX_HELD_OUT / HELD_OUT_SHARE)))
    few = max(2, min(_MIN_HELD_OUT, len(pool) // 4))
    held = hold_out(pool, max(HELD_OUT_SHARE, few / len(pool)), recipe.seed, skips)[1]
    return [replace(sample, label=None) for sample in held]  # Learning from views looks at no training label.


def _labelled(samples: Sequence[Sample], recipe: Recipe, what: str, skips: Skips) -> list[Sample]:
    samples = with_labels(samples, skips, recipe.label_field)
    require_identities(samples, what)
    return samples
