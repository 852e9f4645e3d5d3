"""What the loss compares: each picture with its captions."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mmretrieval.data.storage import digest_of
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.examples import Example
from mmretrieval.train.losses import Features, sigmoid_loss

MAX_LOGIT_SCALE = math.log(100)


class Batch(NamedTuple):
    pixels: Tensor
    """uint8 [n, height, width, 3]"""
    tokens: Tensor
    """int64 [t, context_length]. The remaining fields are those of `Features`."""
    caption_counts: Tensor
    image_ids: Tensor
    text_ids: Tensor


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    tokens = np.concatenate([example.tokens for example in examples])
    arrays = (
        np.stack([example.pixels for example in examples]),
        tokens,
        np.array([len(example.tokens) for example in examples]),
        _ids(example.digest for example in examples),
        _ids(digest_of(row.tobytes()) for row in tokens),  # Captions are the same if the model reads them the same.
    )
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def _ids(digests: Iterable[bytes]) -> np.ndarray:
    return np.array([int.from_bytes(digest[:7]) for digest in digests], dtype=np.int64)


class PictureCaptionPairs(nn.Module):
    """Every trained weight is reached through `forward`, the temperature too, as DDP and FSDP require."""

    def __init__(self, encoder: DualEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        # SigLIP's temperature is beyond CLIP's limit from the start.
        self._max_logit_scale = max(MAX_LOGIT_SCALE, encoder.logit_scale.item())
        # A model with no bias of its own borrows this one. It changes no ranking, so the saved model can do without.
        self.spare_bias = nn.Parameter(torch.zeros(1, device=encoder.device), requires_grad=False)
        for scalar in (encoder.logit_scale, self.logit_bias):
            scalar.data = scalar.data.reshape(1)  # FSDP cannot shard a tensor with no dimensions.
        self.logit_bias.requires_grad_(False)

    @property
    def logit_bias(self) -> nn.Parameter:
        return self.spare_bias if self.encoder.logit_bias is None else self.encoder.logit_bias

    def forward(self, batch: Batch) -> Features:
        images, texts = self.encoder.encode_pixels(batch.pixels), self.encoder.encode_tokens(batch.tokens)
        return Features(images, texts, *batch[2:], self.encoder.logit_scale.exp(), self.logit_bias.clone())

    @torch.no_grad()
    def learn_bias(self, batch: Batch) -> None:
        """Lets the bias train. A borrowed one starts where it suits `batch`, or its first steps would do harm."""
        self.logit_bias.requires_grad_(True)
        if self.encoder.logit_bias is None:
            features = self(batch)
            choices = torch.linspace(-1, 1, 201, device=features.images.device)[:, None] * features.logit_scale
            self.spare_bias.copy_(
                min(choices, key=lambda bias: sigmoid_loss(features._replace(logit_bias=bias)).item())
            )

    @torch.no_grad()
    def limit_temperature(self) -> None:
        self.encoder.logit_scale.clamp_(0, self._max_logit_scale)
