"""One generation of an index: the catalogue, the vectors, and the model that made them."""

import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute, remove, staged, stamp
from mmretrieval.index import layout
from mmretrieval.index.catalogue import Addition, Catalogue
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.names import find_checkpoint

_CATALOGUE_FILE = "catalogue.sqlite"
_VECTORS_FILE = "vectors.f16"
_HALF = np.dtype("<f2")
_MODEL_SETTINGS = ("model", "hub_name", "fingerprint", "dimension")


class Store:
    """The vectors file is only ever appended to, and its rows count once the catalogue lists them.

    Both files stay open, so a store goes on working after its generation has been replaced and deleted.
    """

    def __init__(self, folder: StrPath, generation: str | None = None) -> None:
        """Opens the generation that counts, unless another is named."""
        self.folder = absolute(folder)
        self._pointer_stamp = ""
        while True:
            self.home = self.folder / (generation or layout.read_pointer(self.folder).generation)
            try:
                return self._open()
            except UserError:
                if generation or not self.is_replaced():
                    raise

    def _open(self) -> None:
        self.catalogue = Catalogue(self.home / _CATALOGUE_FILE)
        self._settings = {name: self.catalogue.setting(name) for name in _MODEL_SETTINGS}
        self.model_name: str = self._settings["model"]
        self.fingerprint: str = self._settings["fingerprint"]
        self.dimension: int = self._settings["dimension"]
        try:
            self._file = (self.home / _VECTORS_FILE).open("rb")
        except FileNotFoundError as error:
            raise self._cut_off() from error
        self._close_file = weakref.finalize(self, self._file.close)
        self._vectors: np.ndarray = np.empty((0, self.dimension), _HALF)

    @classmethod
    def create(cls, folder: Path, checkpoint: Checkpoint, dimension: int) -> Self:
        """A new, empty generation, which does not count until it is published."""
        own = folder / layout.model_folder(checkpoint.fingerprint)
        if checkpoint.hub_name is None and checkpoint.folder != own:  # A user's folder may be changed or deleted.
            remove(own)
            with staged(own) as draft:
                checkpoint.copy_to(draft)
        values = checkpoint.name, checkpoint.hub_name, checkpoint.fingerprint, dimension
        return cls._create(folder, dict(zip(_MODEL_SETTINGS, values, strict=True)))

    def create_alike(self) -> Self:
        """A new, empty generation for the same model."""
        return self._create(self.folder, self._settings)

    @classmethod
    def _create(cls, folder: Path, settings: dict[str, Any]) -> Self:
        home = folder / layout.new_generation(settings["fingerprint"])
        home.mkdir()
        (home / _VECTORS_FILE).touch()
        Catalogue.create(home / _CATALOGUE_FILE, settings)
        return cls(folder, home.name)

    def publish(self, *, draft: str | None = None) -> None:
        """Makes this the generation that counts."""
        layout.write_pointer(self.folder, layout.Pointer(self.home.name, draft))

    def close(self) -> None:
        self.catalogue.close()
        self._close_file()

    def version(self) -> str:
        return f"{self.home.name}:{self.catalogue.setting('revision')}"

    def is_replaced(self) -> bool:
        """Whether another generation counts by now. An index that is out of reach has not been replaced."""
        try:
            now = stamp(os.path.join(self.folder, layout.POINTER_FILE))  # noqa: PTH118 - once a search
        except OSError:
            return False
        if now != self._pointer_stamp and layout.read_pointer(self.folder).generation != self.home.name:
            return True
        self._pointer_stamp = now
        return False

    def checkpoint(self) -> Checkpoint:
        """The very model that the vectors were made with."""
        if hub_name := self._settings["hub_name"]:
            found = find_checkpoint(self.model_name)
            if found.fingerprint != self.fingerprint:  # Its publisher has changed it since.
                found = find_checkpoint(hub_name)
        else:
            own = self.folder / layout.model_folder(self.fingerprint)
            found = Checkpoint(str(own), own)
        self.require_model(found)
        return replace(found, name=self.model_name)

    def require_model(self, checkpoint: Checkpoint) -> None:
        if checkpoint.fingerprint != self.fingerprint:
            other = "which has changed since" if checkpoint.name == self.model_name else f"not with {checkpoint.name}"
            raise UserError(
                f"The index {self.folder} was made with the model {self.model_name}, {other}; leave out --model, "
                f"or switch with: mmretrieval change-model --index {self.folder} --model {checkpoint.name}"
            )

    def vectors(self) -> np.ndarray:
        """float16 [rows, dimension], mapped from the file."""
        count, vectors = self.catalogue.vector_count(), self._vectors
        if count != len(vectors):
            try:
                mapped = mmap.mmap(self._file.fileno(), self._offset(count), access=mmap.ACCESS_READ)
            except ValueError as error:
                raise self._cut_off() from error
            self._vectors = vectors = np.frombuffer(mapped, _HALF).reshape(count, self.dimension)
        return vectors

    def append(self, vectors: Mapping[bytes, np.ndarray], additions: Sequence[Addition] = ()) -> None:
        """Stores new vectors, given by their pictures' digests, and then the pictures. Needs the writer's lock."""
        stored = len(self.vectors())
        if vectors:
            with (self.home / _VECTORS_FILE).open("r+b") as file:
                file.seek(self._offset(stored))  # Overwrites what a killed run left unlisted.
                file.write(np.array(list(vectors.values()), dtype=_HALF).data)
                file.flush()
                os.fsync(file.fileno())
        self.catalogue.add(stored, list(vectors), additions)

    def _offset(self, row: int) -> int:
        return row * self.dimension * _HALF.itemsize

    def _cut_off(self) -> UserError:
        return UserError(f"{self.home / _VECTORS_FILE} is missing or cut off; restore it, or build a new index.")
