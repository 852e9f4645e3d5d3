"""Putting together what a run trains: the model, its optimizer, its feed, and the models that it could save."""

import logging
import random
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from mmretrieval.data.workers import map_readable_in_workers
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.models.additions import Additions
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.train import survey
from mmretrieval.train.candidates import Candidate, Candidates, load_start
from mmretrieval.train.examples import Loader, fixed_example
from mmretrieval.train.feed import Feed, portable_tokenizer
from mmretrieval.train.identities import CONFUSERS, IdentityStream
from mmretrieval.train.memo import Memo, frozen_depth
from mmretrieval.train.pairs import Batch, Pairs
from mmretrieval.train.plan import Plan
from mmretrieval.train.step import Learner, seed_torch
from mmretrieval.train.tuning import prepare

log = logging.getLogger(__name__)

_PROBE_SIZE = 8


class Setup:
    """Under `torchrun`, every rank calls each method at the same time."""

    def __init__(self, plan: Plan, start: Checkpoint, memo_file: Path) -> None:
        self.plan, self.start = plan, start
        recipe, team = plan.recipe.model_copy(update={"compile": plan.compiles}), plan.team
        on_cpu = team.device.type == "cpu"
        self._identities = plan.stream.identities if isinstance(plan.stream, IdentityStream) else {}
        first = load_start(start, recipe)
        encoder = first.encoder
        if first.additions.head is not None and not recipe.projection and team.is_leader:
            log.warning("The model's projection head stays as it is, and the loss sees only the towers below it.")
        if recipe.reshapes and first.additions.answers_text and team.is_leader:
            log.info("This model keeps its pooling and its picture size.")
        seed_torch(recipe.seed)
        prepare(encoder, recipe)
        pairs = Pairs(encoder, recipe, list(self._identities)).to(team.device)
        loader = Loader(recipe, encoder.preprocess, None if on_cpu else portable_tokenizer(start, encoder))
        self.feed = Feed(loader, encoder, plan.validation.picture_ids())
        self.learner = Learner(pairs, recipe, team, plan.steps, self._probe())
        # A GPU computes the frozen blocks sooner than a disk could return them.
        depth = frozen_depth(encoder) if on_cpu and not (recipe.fsdp or recipe.compile) else 0
        self._memo = Memo(memo_file, depth) if depth else None
        if self._memo and plan.repeats_pixels:
            self._memo.attach(encoder)
        self._candidates = Candidates(start, recipe, team.device, self._memo)

    def close(self) -> None:
        if self._memo:
            self._memo.close()

    def candidate(self, *, tuned: bool) -> Candidate | None:
        """For the leader: the model that would be saved now."""
        weights, recipe = self.learner.tuned(), self.plan.recipe
        if not self.plan.team.is_leader:
            return None
        if not tuned:
            return self._candidates.untuned()
        candidate = self._candidates.tuned(weights)
        if not recipe.projection:
            return candidate
        # The head in training suits neither a blend of the tower, nor identities that it has not seen, as well as this.
        head = survey.fit_head(*self._survey(candidate.towers, whole=False), recipe.projection, recipe.shrinkage)
        return candidate.adding(head=head.numpy())

    def start_from_survey(self) -> list[list[int]]:
        """A head and a classifier start at their best for the starting model. Random ones would mislead the tower.

        Returns the first `confusable_identities`, if the recipe mines them.
        """
        recipe, first, nearest = self.plan.recipe, {}, []
        whole = bool(recipe.classifies or recipe.mine_epochs)
        if (recipe.projection or whole) and self.plan.team.is_leader:
            vectors, ids = self._survey(self._candidates.at_first_step().towers, whole=whole)
            if recipe.projection:
                head = survey.fit_head(vectors, ids, recipe.projection, recipe.shrinkage)
                first = {"head.weight": head[:, :-1], "head.bias": head[:, -1]}
                vectors = torch.from_numpy(Additions(head.numpy(), answers_text=False).finish_images(vectors.numpy()))
            if recipe.classifies:
                first["centres"] = survey.centres(vectors, ids, len(self._identities))
            if recipe.mine_epochs:
                nearest = self._nearest(vectors, ids)
        first, nearest = self.plan.team.from_leader((first, nearest))
        self.learner.start_with(first)
        return nearest

    def confusable_identities(self) -> list[list[int]]:
        """For each identity, those that lie nearest to it now, going by the whole training set."""
        weights, head, nearest = self.learner.tuned(), self.learner.head(), None
        if self.plan.team.is_leader:
            nearest = self._nearest(*self._survey(self._candidates.as_trained(weights, head).model, whole=True))
        return self.plan.team.from_leader(nearest)

    def _nearest(self, vectors: Tensor, ids: Tensor) -> list[list[int]]:
        centres = survey.centres(vectors, ids, len(self._identities)).to(self.plan.team.device)
        return survey.nearest_others(centres, CONFUSERS).tolist()

    def _survey(self, model: Model, *, whole: bool) -> tuple[Tensor, Tensor]:
        """The vectors and identities' numbers of the training pictures, or of enough of them to fit a head."""
        identities = list(self._identities.values())
        numbers = {pictures[0].label: number for number, pictures in enumerate(identities)}
        most = None if whole else self.plan.surveyed_for_head
        if most and most < self.plan.stream.size:
            random.Random(0).shuffle(identities)
            share = max(8, 2 * most // len(identities))
            identities = [pictures[:share] for pictures in sorted(identities, key=lambda own: len(own) < 2)]
        kept, vectors = model.encode_samples(list(islice(chain(*identities), most)), self.plan.stream.skips)
        return torch.from_numpy(vectors), torch.tensor([numbers[sample.label] for sample in kept])

    def _probe(self) -> Batch:
        """A few examples that are the same on every rank and in every process that resumes."""
        samples = self.plan.stream.corpora[0].known or self.plan.validation.samples
        load = partial(fixed_example, self.feed.loader)
        loaded = map_readable_in_workers(load, samples, self.plan.stream.skips, chunk=_PROBE_SIZE)
        if probe := [example for _, example in islice(loaded, _PROBE_SIZE)]:
            return self.feed.collate(probe)
        raise UserError("None of the training pictures could be read; check the files named above.")
