"""Choosing how a model's towers run, and loading each only when it is needed."""

import json
import logging
import platform
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmretrieval.cache import GIB, cached, fingerprint, read_json
from mmretrieval.encode.finishing import finished_images, finished_texts
from mmretrieval.encode.towers import ImageTower, TextTower
from mmretrieval.models.additions import Additions
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.spec import ModelSpec

if TYPE_CHECKING:
    from mmretrieval.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)

ENGINE_VERSION = 1
"""Part of each cache key. Raise it with any change to what is cached, the calibration inputs included."""
CACHE_LIMIT = 10 * GIB
_MANIFEST = "manifest.json"


class TorchEngine:
    """Runs a torch model as it is at the time of each call."""

    def __init__(self, encoder: "DualEncoder", *, exact: bool, additions: Additions | None = None) -> None:
        from mmretrieval.encode.torch_towers import TorchImageTower, TorchTextTower

        additions = additions or Additions()
        self.spec = additions.finish_spec(encoder.spec)
        self.image = finished_images(TorchImageTower(encoder, exact=exact), additions)
        self.text = finished_texts(lambda: TorchTextTower(encoder, exact=exact), additions)


class CheckpointEngine:
    """Runs a stored model: in the fast CPU engine where that applies, and otherwise in torch."""

    def __init__(self, checkpoint: Checkpoint, device: str, *, exact: bool, int8: bool) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._exact = exact
        self._fast = int8 and not exact and device == "cpu"
        self._encoder: DualEncoder | None = None
        spec = cached(
            "specs",
            (checkpoint.fingerprint, ENGINE_VERSION),
            lambda entry: entry.write_text(self._load().spec.to_json()),
            lambda entry: ModelSpec.from_json(entry.read_text()),
        )
        self.spec = checkpoint.additions.finish_spec(spec)

    @cached_property
    def image(self) -> ImageTower:
        return finished_images(self._image_tower(), self._checkpoint.additions)

    @cached_property
    def text(self) -> TextTower:
        return finished_texts(self._text_tower, self._checkpoint.additions)

    def _image_tower(self) -> ImageTower:
        if folder := self._built("image"):
            from mmretrieval.encode.cpu.runtime import CpuImageTower

            return CpuImageTower(folder, self.spec.preprocess)
        return self._torch.image

    def _text_tower(self) -> TextTower:
        if folder := self._built("text"):
            from mmretrieval.encode.cpu.runtime import CpuTextTower

            return CpuTextTower(folder)
        return self._torch.text

    @cached_property
    def _torch(self) -> TorchEngine:
        return TorchEngine(self._load().to(self._device), exact=self._exact)

    def _load(self) -> "DualEncoder":
        if self._encoder is None:
            log.info("Loading the model %s.", self._checkpoint.name)
            encoder = self._checkpoint.load()
            self._checkpoint.require_unchanged()
            self._encoder = encoder
        return self._encoder

    def _built(self, tower: str) -> Path | None:
        """The folder of a tower in the CPU engine, which is built first if it is missing or damaged."""
        if not self._fast:
            return None
        import onnxruntime

        def read(entry: Path) -> Path | None:
            record = read_json(entry / _MANIFEST)[tower]
            if record and record["fingerprint"] != _fingerprint(entry / tower):
                raise ValueError("damaged")
            return entry / tower if record else None

        # The engine is checked where it is built, so a home folder shared with another processor needs a second one.
        processor = platform.machine(), np.show_config(mode="dicts")["SIMD Extensions"]
        key = (self._checkpoint.fingerprint, ENGINE_VERSION, onnxruntime.__version__, processor)
        return cached("engines", key, self._build, read, limit=CACHE_LIMIT)

    def _build(self, entry: Path) -> None:
        """Builds both towers while the torch model is at hand, so that no later command has to load it."""
        encoder = self._load()
        log.info("Building its fast engine for this processor. This happens once, and takes up to a few minutes.")
        from mmretrieval.encode.cpu.build import build_towers

        manifest = {
            tower: precision and {"precision": precision, "fingerprint": _fingerprint(entry / tower)}
            for tower, precision in build_towers(encoder, entry).items()
        }
        (entry / _MANIFEST).write_text(json.dumps(manifest))
        if all(manifest.values()):
            self._encoder = None


def _fingerprint(folder: Path) -> str:
    return fingerprint(sorted(folder.glob("[!.]*")))
