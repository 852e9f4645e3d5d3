"""Towers that run the model in its own library: on a GPU, under `--exact`, and while it trains."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mmretrieval.cache import GIB
from mmretrieval.models.devices import half_precision
from mmretrieval.models.dual_encoder import DualEncoder


class _TorchTower:
    def __init__(self, encoder: DualEncoder, *, exact: bool) -> None:
        self._encoder = encoder
        self._dtype = None if exact else half_precision(encoder.device)
        if self._dtype and encoder.device.type == "cuda":
            self._dtype = torch.float16  # As quick as bfloat16 there, with three more bits.
        self._turn = threading.Lock()  # torch already spreads one call over the whole device.

    def _run(self, encode: Callable[[Tensor], Tensor], batch: Tensor) -> np.ndarray:
        device = self._encoder.device
        # On CUDA, convolutions in float32 would silently use a 10-bit mantissa.
        with self._turn, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            batch = batch.to(device, non_blocking=True)
            with torch.autocast(device.type, self._dtype, enabled=self._dtype is not None):
                vectors = encode(batch)
            if self._dtype and not vectors.isfinite().all():  # float16 overflows in a few large models.
                vectors = encode(batch)
            return vectors.cpu().numpy()


class TorchImageTower(_TorchTower):
    def __init__(self, encoder: DualEncoder, *, exact: bool) -> None:
        super().__init__(encoder, exact=exact)
        self.batch_size = _pictures_at_once(encoder.device)
        self.workers = 1 if encoder.device.type == "cpu" else 2  # One gathers its batch while the other's runs.
        self.decode_at_least = None if exact else encoder.preprocess.decode_at_least

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        pinned = self._encoder.device.type == "cuda"
        batch = torch.empty((len(pixels), *pixels[0].shape), dtype=torch.uint8, pin_memory=pinned)
        np.stack(pixels, out=batch.numpy())
        return self._run(self._encoder.encode_pixels, batch)


class TorchTextTower(_TorchTower):
    def __init__(self, encoder: DualEncoder, *, exact: bool) -> None:
        super().__init__(encoder, exact=exact)
        self.batch_size = 64 if encoder.device.type == "cpu" else 512

    def tokenize(self, texts: Sequence[str]) -> np.ndarray:
        return self._encoder.tokenize(texts)

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        return self._run(self._encoder.encode_tokens, torch.from_numpy(tokens))


def _pictures_at_once(device: torch.device) -> int:
    """A large card finishes a small batch sooner than Python can hand it the operations."""
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= 20 * GIB:
        return 256
    return 32 if device.type == "cpu" else 128
