"""Choosing how a model's towers run, and loading each only when it is needed."""

from functools import cached_property
from typing import TYPE_CHECKING

from mmretrieval.cache import cached
from mmretrieval.encode.towers import ImageTower, TextTower
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.spec import ModelSpec

if TYPE_CHECKING:
    from mmretrieval.models.dual_encoder import DualEncoder

_SPEC_VERSION = 1


class TorchEngine:
    """Runs a torch model as it is at the time of each call."""

    def __init__(self, encoder: "DualEncoder", *, exact: bool) -> None:
        from mmretrieval.encode.torch_towers import TorchImageTower, TorchTextTower

        self.spec = encoder.spec
        self.image: ImageTower = TorchImageTower(encoder, exact=exact)
        self.text: TextTower = TorchTextTower(encoder, exact=exact)


class CheckpointEngine:
    """Runs a stored model."""

    def __init__(self, checkpoint: Checkpoint, device: str, *, exact: bool) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._exact = exact
        self.spec = cached(
            "specs",
            (checkpoint.fingerprint, _SPEC_VERSION),
            lambda entry: entry.write_text(self._torch.spec.to_json()),
            lambda entry: ModelSpec.from_json(entry.read_text()),
        )

    @cached_property
    def image(self) -> ImageTower:
        return self._torch.image

    @cached_property
    def text(self) -> TextTower:
        return self._torch.text

    @cached_property
    def _torch(self) -> TorchEngine:
        return TorchEngine(self._checkpoint.load().to(self._device), exact=self._exact)
