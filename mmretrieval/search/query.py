"""Searching an index."""

import os
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mmretrieval.data.sample import Sample
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute, size_on_disk
from mmretrieval.index import neighbours
from mmretrieval.index.catalogue import FORMAT_VERSION, Entry
from mmretrieval.index.store import Store

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mmretrieval.data.pictures import PictureLike


@dataclass(frozen=True)
class Hit:
    id: int
    path: str
    score: float
    """The cosine between the query and the picture. Scores of different queries are not comparable."""
    captions: tuple[str, ...]
    label: str | None
    metadata: dict[str, Any]
    copies: tuple[str, ...]
    """The paths of other files with the same content."""


class Index:
    """An index, open for searching. Several threads may search at once, and they see what is added meanwhile."""

    def __init__(self, store: Store, model: Model | None, device: str | None, exact: bool) -> None:
        self._store = store
        self._model = model
        self._device = device
        self._exact = exact
        self._neighbours = neighbours.Neighbours(store)
        self._loading = threading.Lock()

    @classmethod
    def open(
        cls, folder: StrPath, *, model: ModelLike | None = None, device: str | None = None, exact: bool = False
    ) -> Self:
        """Opens an index with the model that it remembers. A `model` given here must be that same one."""
        store = Store(folder)
        # The CPU engine answers a query long before torch could be imported and a GPU woken.
        device = "cpu" if device in (None, "auto") else device
        loaded = None if model is None else load_model(model, device=device, exact=exact)
        if loaded:
            store.require_model(loaded.checkpoint)
        return cls(store, loaded, device, exact)

    def __len__(self) -> int:
        return self._store.catalogue.picture_count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    @property
    def model(self) -> Model:
        with self._loading:
            if self._model is None:
                self._model = Model.from_checkpoint(self._store.checkpoint(), device=self._device, exact=self._exact)
            return self._model

    def search(
        self,
        text: str | None = None,
        *,
        image: "PictureLike | None" = None,
        vector: "ArrayLike | None" = None,
        top: int = 10,
    ) -> list[Hit]:
        """The best matches, best first. A text, a picture and a vector given together count equally."""
        if top < 1:
            raise UserError(f"Cannot return {top} results; ask for at least one.")
        parts = []
        if text and text.strip():
            parts.append(self.model.encode_texts([text])[0])
        if image is not None:
            parts.append(self._image_vector(image))
        if vector is not None:
            parts.append(self._unit(vector))
        if not parts:
            raise UserError("There is nothing to search for; give a text or a picture.")
        return self._nearest(self._unit(np.sum(parts, axis=0)), top)

    def sample(self, picture_id: int) -> Sample | None:
        """The picture with a hit's `id`, which `read_picture` reads even from inside a shard."""
        entry = self._store.catalogue.by_id(picture_id)
        return entry.sample if entry else None

    def first(self, count: int) -> dict[int, Sample]:
        """The first pictures that were indexed, by id."""
        return {entry.id: entry.sample for entry in self._store.catalogue.first(count)}

    def info(self) -> dict[str, Any]:
        store = self._store
        return {
            "count": len(self),
            "model": store.model_name,
            "fingerprint": store.fingerprint,
            "dimension": store.dimension,
            "size": size_on_disk(store.folder),
            "kind": neighbours.KIND,
            "recall": 1.0,  # An exact search is what recall is measured against.
            "format_version": FORMAT_VERSION,
            "sources": store.catalogue.sources(),
            "skipped": [{"path": path, "reason": why} for path, why in store.catalogue.skipped().items()],
        }

    def _image_vector(self, image: "PictureLike") -> np.ndarray:
        # A hit's path is a fine query even where it names no file, as inside a shard.
        name = image.path if isinstance(image, Sample) else image
        if isinstance(name, str | os.PathLike) and not os.path.exists(name):  # noqa: PTH110
            catalogue = self._store.catalogue
            if entry := catalogue.by_path(os.fspath(name)) or catalogue.by_path(str(absolute(name))):
                return self._unit(self._store.vectors()[entry.row])
        return self.model.encode_images([image])[0]

    def _unit(self, vector: "ArrayLike") -> np.ndarray:
        values = np.asarray(vector, dtype=np.float32).ravel()
        if len(values) != self._store.dimension:
            raise UserError(f"The query has {len(values)} numbers; this index takes {self._store.dimension}.")
        length = np.linalg.norm(values)
        if not 0 < length < np.inf:
            raise UserError("The query vector is zero or not a number; give one from the index's model.")
        return values / length

    def _nearest(self, query: np.ndarray, top: int) -> list[Hit]:
        if self._neighbours.count != self._store.catalogue.vector_count():
            self._neighbours = neighbours.Neighbours(self._store)
        found, k = self._neighbours, top
        while True:
            scores, rows = found.search(query, k)
            copies: dict[int, list[Entry]] = {}
            for entry in self._store.catalogue.by_rows(rows.tolist()):
                copies.setdefault(entry.row, []).append(entry)
            # The vectors of deleted pictures stay in the file, so there may be fewer pictures than rows.
            if len(copies) >= top or k >= found.count:
                ranked = zip(scores.tolist(), rows.tolist(), strict=True)
                return [_hit(score, *copies[row]) for score, row in ranked if row in copies][:top]
            k *= 8


def _hit(score: float, entry: Entry, *copies: Entry) -> Hit:
    sample, paths = entry.sample, tuple(copy.sample.path for copy in copies)
    return Hit(entry.id, sample.path, min(score, 1.0), sample.captions, sample.label, sample.metadata, paths)
