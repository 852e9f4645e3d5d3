"""The one interface to a torch model, whichever library it comes from."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmretrieval.models.spec import ModelSpec, Preprocess

# No checkpoint states its languages, but its vocabulary's size tells: CLIP's, SigLIP 1's, BERT's two, and RoBERTa's.
_ENGLISH_VOCABULARIES = (49408, 32000, 30522, 28996, 50265)


class DualEncoder(nn.Module, ABC):
    """A picture tower and a text tower that meet in one space of unit vectors."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, preprocess: Preprocess, *, context_length: int, vocabulary_size: int
    ) -> None:
        super().__init__()
        self.network = network
        self.preprocess = preprocess
        self.context_length = context_length
        self.vocabulary_size = vocabulary_size
        self._tokenizing = threading.Lock()  # transformers' tokenizers change their own settings on each call.
        for name, values in (("mean", preprocess.mean), ("std", preprocess.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def logit_scale(self) -> nn.Parameter:
        """The logarithm of the inverse temperature."""
        return self.network.get_parameter("logit_scale")

    @property
    def logit_bias(self) -> nn.Parameter | None:
        """Only models trained with the sigmoid loss have one."""
        return getattr(self.network, "logit_bias", None)

    @property
    def spec(self) -> ModelSpec:
        english_only = self.vocabulary_size in _ENGLISH_VOCABULARIES
        return ModelSpec(
            self.dimension, self.logit_scale.exp().item(), self.context_length, english_only, self.preprocess
        )

    def tokenize(self, texts: Sequence[str]) -> np.ndarray:
        """int64 [n, context_length], cut and padded as the checkpoint was trained. Any thread may call it."""
        with self._tokenizing:
            return self._tokenize(texts)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """uint8 [n, height, width, 3], from `fit_picture`, to float32 unit vectors [n, dimension]."""
        normalized = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        return functional.normalize(self.image_features(normalized).float(), dim=-1)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """int64 [n, context_length], from `tokenize`, to float32 unit vectors [n, dimension]."""
        return functional.normalize(self.text_features(tokens).float(), dim=-1)

    @property
    @abstractmethod
    def dimension(self) -> int: ...

    @abstractmethod
    def image_features(self, pixels: Tensor) -> Tensor:
        """Normalised float [n, 3, height, width] to [n, dimension]."""

    @abstractmethod
    def text_features(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def _tokenize(self, texts: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes a folder that the model's own library loads without us."""
