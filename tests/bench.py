"""A learner and its batches, without a run around them."""

import torch

from mmretrieval.data.parallel import batched
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train.candidates import load_start
from mmretrieval.train.examples import Loader, fixed_example
from mmretrieval.train.feed import Feed
from mmretrieval.train.identities import by_identity
from mmretrieval.train.pairs import Pairs
from mmretrieval.train.recipe import load_recipe
from mmretrieval.train.step import Learner, seed_torch
from mmretrieval.train.team import Team
from mmretrieval.train.tuning import prepare

ALONE = Team(torch.device("cpu"))


class Bench:
    def __init__(self, folder, samples, team=ALONE, **settings):
        recipe = load_recipe(**{"top_blocks": "all", "precision": "fp32", "pairs": "captions", **settings})
        encoder = load_start(find_checkpoint(folder)).encoder
        seed_torch(0)
        prepare(encoder, recipe)
        self.pairs = Pairs(encoder, recipe, list(by_identity(samples))).to(team.device)
        self.feed = Feed(Loader(recipe, encoder.preprocess), encoder)
        self.examples = [fixed_example(self.feed.loader, sample) for sample in samples]
        self.learner = Learner(self.pairs, recipe, team, 10, self.feed.collate(self.examples[:16]))

    @property
    def whole(self):
        return self.feed.collate(self.examples)

    @property
    def chunks(self):
        return list(map(self.feed.collate, batched(self.examples, self.learner.micro_batch)))

    def backward(self, number=1):
        return self.learner.backward(self.chunks, number)["loss"].item()

    def step(self, number=1, lr=1e-3):
        return self.learner.step(self.chunks, number, lr)
