"""An index's folder: the catalogue, the vectors, and the model that made them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute, remove, staged
from mmretrieval.index.catalogue import Addition, Catalogue
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.names import find_checkpoint

CATALOGUE_FILE = "catalogue.sqlite"
LOCK_FILE = "writer.lock"
_VECTORS_FILE = "vectors.f16"
_MODEL_FOLDER = "model"
_HALF = np.dtype("<f2")


class Store:
    """The vectors file is only ever appended to, and its rows count once the catalogue lists them."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = absolute(folder)
        if not self.exists(self.folder):
            raise UserError(f"There is no index in {folder}; build one with: mmretrieval index SOURCE --index {folder}")
        self.catalogue = Catalogue(self.folder / CATALOGUE_FILE)
        self.model_name: str = self.catalogue.settings["model"]
        self.fingerprint: str = self.catalogue.settings["fingerprint"]
        self.dimension: int = self.catalogue.settings["dimension"]

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / CATALOGUE_FILE).is_file()

    @staticmethod
    def has_vectors(folder: Path) -> bool:
        if not Store.exists(folder):
            return False
        with closing(Store(folder)) as store:
            return store.catalogue.vector_count() > 0

    @staticmethod
    def claim(folder: Path) -> None:
        """Makes the folder for an index, unless it holds a user's other files. The vectors file marks it as ours."""
        ours = Store.exists(folder) or (folder / _VECTORS_FILE).exists()
        if not ours and folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
            raise UserError(f"{folder} holds other files than an index; give the index a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _VECTORS_FILE).touch()

    @staticmethod
    def create(folder: Path, checkpoint: Checkpoint, dimension: int) -> None:
        own = folder / _MODEL_FOLDER
        if checkpoint.hub_name is None and checkpoint.folder != own:  # A user's folder may be changed or deleted.
            remove(own)
            with staged(own) as draft:
                checkpoint.copy_to(draft)
        settings = {
            "model": checkpoint.name,
            "hub_name": checkpoint.hub_name,
            "fingerprint": checkpoint.fingerprint,
            "dimension": dimension,
        }
        with staged(folder / CATALOGUE_FILE) as draft:
            Catalogue.create(draft, settings)

    def close(self) -> None:
        self.catalogue.close()

    def version(self) -> str:
        return str(self.catalogue.revision())

    def is_replaced(self) -> bool:
        return False

    def checkpoint(self) -> Checkpoint:
        """The very model that the vectors were made with."""
        if hub_name := self.catalogue.settings["hub_name"]:
            found = find_checkpoint(self.model_name)
            if found.fingerprint != self.fingerprint:  # Its publisher has changed it since.
                found = find_checkpoint(hub_name)
        else:
            found = Checkpoint(str(self.folder / _MODEL_FOLDER), self.folder / _MODEL_FOLDER)
        self.require_model(found)
        return replace(found, name=self.model_name)

    def require_model(self, checkpoint: Checkpoint) -> None:
        if checkpoint.fingerprint != self.fingerprint:
            other = "which has changed since" if checkpoint.name == self.model_name else f"not with {checkpoint.name}"
            raise UserError(
                f"The index {self.folder} was made with the model {self.model_name}, {other}; "
                "leave out --model, or build a new index in another folder."
            )

    def vectors(self) -> np.ndarray:
        """float16 [rows, dimension], mapped from the file."""
        shape = (self.catalogue.vector_count(), self.dimension)
        try:
            return (
                np.memmap(self.folder / _VECTORS_FILE, _HALF, "r", shape=shape) if shape[0] else np.empty(shape, _HALF)
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.folder / _VECTORS_FILE} is missing or cut off; restore it, or build a new index."
            ) from error

    def append(self, vectors: Mapping[bytes, np.ndarray], additions: Sequence[Addition]) -> None:
        """Stores new vectors, given by their pictures' digests, and then the pictures. Needs the writer's lock."""
        stored = len(self.vectors())
        if vectors:
            with (self.folder / _VECTORS_FILE).open("r+b") as file:
                file.seek(stored * self.dimension * _HALF.itemsize)  # Overwrites what a killed run left unlisted.
                file.write(np.array(list(vectors.values()), dtype=_HALF).tobytes())
                file.flush()
                os.fsync(file.fileno())
        self.catalogue.add(stored, list(vectors), additions)
