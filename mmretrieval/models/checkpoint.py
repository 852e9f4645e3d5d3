"""A model folder, and the fingerprint of what is in it."""

import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mmretrieval.cache import fingerprint
from mmretrieval.errors import UserError, reason
from mmretrieval.models import additions
from mmretrieval.models.additions import Additions

if TYPE_CHECKING:
    from mmretrieval.models.dual_encoder import DualEncoder

Library = Literal["open_clip", "transformers"]

OPEN_CLIP_CONFIG = "open_clip_config.json"
SETTINGS_FILES = (
    *(OPEN_CLIP_CONFIG, "config.json", "preprocessor_config.json", "processor_config.json", "*.index.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *(additions.SETTINGS_FILE, additions.HEAD_FILE),
)
WEIGHT_FILES: dict[Library, tuple[str, ...]] = {
    "open_clip": ("open_clip*.safetensors", "open_clip*.bin", "model.safetensors"),
    "transformers": ("model*.safetensors", "pytorch_model*.bin"),
}
"""In order of preference."""


def library_of(folder: Path) -> Library | None:
    if (folder / OPEN_CLIP_CONFIG).is_file():
        return "open_clip"
    return "transformers" if (folder / "config.json").is_file() else None


@dataclass(frozen=True)
class Checkpoint:
    """A folder that open_clip or transformers can load."""

    name: str
    """What the user called it."""
    folder: Path
    hub_name: str | None = None
    """A name that fetches these same files again. None for a user's folder."""

    @property
    def library(self) -> Library:
        if library := library_of(self.folder):
            return library
        raise UserError(
            f"{self.name} is not a model: it has neither {OPEN_CLIP_CONFIG} nor config.json; "
            "name the folder that has, such as the model folder of a training run."
        )

    @property
    def files(self) -> list[Path]:
        """The files that decide the model's vectors."""
        patterns, present = WEIGHT_FILES[self.library], sorted(self.folder.iterdir())
        for pattern in patterns:
            if any(fnmatch(file.name, pattern) for file in present):
                return [
                    file for file in present if any(fnmatch(file.name, kind) for kind in (pattern, *SETTINGS_FILES))
                ]
        raise UserError(f"The model {self.name} has no weights file ({patterns[0]}); copy it again.")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of weights, architecture, preprocessing and tokenizer."""
        return fingerprint(self.files)

    @cached_property
    def additions(self) -> Additions:
        return Additions.read(self.folder)

    def copy_to(self, folder: Path) -> None:
        folder.mkdir()
        for file in self.files:
            shutil.copyfile(file, folder / file.name)
        self.require_unchanged()

    def require_unchanged(self) -> None:
        """Weights are read later than they are fingerprinted, and must not be filed under another's fingerprint."""
        if fingerprint(self.files) != self.fingerprint:
            raise UserError(f"The model {self.name} has changed since it was opened; load it again.")

    def load(self) -> "DualEncoder":
        """The torch model, in float32 on the CPU, in evaluation mode. Every weight comes from the folder."""
        library, _ = self.library, self.files
        try:
            if library == "open_clip":
                from mmretrieval.models.open_clip_encoder import OpenClipEncoder

                return OpenClipEncoder.from_folder(self.folder).eval()
            from mmretrieval.models.transformers_encoder import TransformersEncoder

            return TransformersEncoder.from_folder(self.folder).eval()
        except Exception as error:  # Each library has its own exceptions for damaged or foreign files.
            raise UserError(
                f"Cannot load the model {self.name} ({reason(error)}); it must be a whole CLIP or SigLIP checkpoint."
            ) from error
