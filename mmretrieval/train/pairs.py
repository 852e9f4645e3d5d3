"""The model as training sees it: a batch in, and out all that the loss needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.comparisons import Side, pictures_with_captions
from mmretrieval.train.losses import sigmoid_loss
from mmretrieval.train.recipe import Recipe

MAX_LOGIT_SCALE = math.log(100)
_CLASS_LOGIT_SCALE = 16


class Batch(NamedTuple):
    """n examples with p pictures and t texts, in the computer's memory. The last six fields are those of `Features`."""

    pixels: Tensor
    """uint8 [p, height, width, 3]"""
    tokens: Tensor
    """int64 [t, context_length]"""
    image_ids: Tensor
    text_ids: Tensor
    image_counts: Tensor
    text_counts: Tensor
    groups: Tensor
    margins: Tensor


class Features(NamedTuple):
    """The features of two batches join field by field."""

    images: Tensor
    """Unit vectors [p, dimension]."""
    texts: Tensor
    image_ids: Tensor
    """[p], equal for copies."""
    text_ids: Tensor
    image_counts: Tensor
    """[n]: how many pictures each example has."""
    text_counts: Tensor
    groups: Tensor
    """[n], equal for examples that belong together."""
    margins: Tensor
    """[n]"""
    class_losses: Tensor
    """[n], or empty if the recipe has no classifier."""
    logit_scale: Tensor
    """The inverse temperature, once for each batch that was joined. `logit_bias` likewise."""
    logit_bias: Tensor

    @property
    def sides(self) -> tuple[Side, Side]:
        return Side(self.images, self.image_ids, self.image_counts), Side(self.texts, self.text_ids, self.text_counts)


class Pairs(nn.Module):
    """Every trained weight is reached through `forward`, the temperature too, as DDP and FSDP require."""

    classes: Tensor

    def __init__(self, encoder: DualEncoder, recipe: Recipe, groups: Sequence[int] = ()) -> None:
        """`groups` are those that a classifier tells apart."""
        super().__init__()
        self.encoder = encoder
        # SigLIP's temperature is beyond CLIP's limit from the start.
        self._max_logit_scale = max(MAX_LOGIT_SCALE, encoder.logit_scale.item())
        # A model with no bias of its own borrows this one. It changes no ranking, so the saved model can do without.
        self.spare_bias = nn.Parameter(torch.zeros(1))
        for scalar in (encoder.logit_scale, self.logit_bias):
            scalar.data = scalar.data.reshape(1)  # FSDP cannot shard a tensor with no dimensions.
        self.spare_bias.requires_grad_(False)
        self.logit_bias.requires_grad_(recipe.loss == "sigmoid")
        encoder.logit_scale.requires_grad_(recipe.learns_temperature)
        width = min(recipe.projection or encoder.dimension, encoder.dimension)
        self.head = nn.Linear(encoder.dimension, width) if recipe.projection else None
        self.centres = nn.Parameter(torch.randn(len(groups), width)) if recipe.classifies else None
        self.register_buffer("classes", torch.tensor(groups), persistent=False)

    @property
    def logit_bias(self) -> nn.Parameter:
        return self.spare_bias if self.encoder.logit_bias is None else self.encoder.logit_bias

    def forward(self, batch: Batch) -> Features:
        encoder = self.encoder
        tokens, *rest = (field.to(encoder.device, non_blocking=True) for field in batch[1:])
        nothing = torch.empty(0, encoder.dimension, device=encoder.device)
        texts = encoder.encode_tokens(tokens) if len(tokens) else nothing
        # Only now, because the text tower waits for the device when it reads its captions' lengths.
        pixels = batch.pixels.to(encoder.device, non_blocking=True)
        images = encoder.encode_pixels(pixels) if len(pixels) else nothing
        features = Features(images, texts, *rest, nothing[:, 0], encoder.logit_scale.exp(), self.logit_bias.clone())  # type: ignore[call-arg]
        with torch.autocast(encoder.device.type, enabled=False):
            if self.head:
                features = features._replace(images=normalize(self.head(images), dim=1))
            if self.centres is not None:
                logits = _CLASS_LOGIT_SCALE * features.images @ normalize(self.centres, dim=1).T
                known, targets = (features.groups[:, None] == self.classes).max(dim=1)  # A twin has no class.
                features = features._replace(class_losses=known * cross_entropy(logits, targets, reduction="none"))
        return features

    @torch.no_grad()
    def fit_spare_bias(self, batch: Batch) -> None:
        """A borrowed bias starts where it suits `batch`, or its first steps would do harm."""
        features = self(batch)
        comparison, scale = pictures_with_captions(*features.sides)[0], features.logit_scale
        choices = torch.linspace(-1, 1, 201, device=scale.device)[:, None] * scale
        self.spare_bias.copy_(min(choices, key=lambda bias: sigmoid_loss(comparison, scale, bias).item()))

    @torch.no_grad()
    def limit_temperature(self) -> None:
        self.encoder.logit_scale.clamp_(0, self._max_logit_scale)
