"""The parts of a query, each made into a vector: texts, pictures and ready vectors, with their weights."""

import math
import os
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from mmretrieval.data.sample import Location, Sample
from mmretrieval.data.storage import content_digest, digest_of
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.files import absolute
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.snapshot import Snapshot
from mmretrieval.search.hits import Hit

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mmretrieval.data.pictures import PictureLike

Picture: TypeAlias = "PictureLike | Hit"
Term: TypeAlias = "Picture | ArrayLike | tuple[Picture | ArrayLike, float]"
"""A `str` is a text here, so a picture's path must be a `Path`. A pair gives a term its weight."""

PICTURE_WEIGHT = 0.4
"""Cosines between pictures spread much wider than those with a text. At this weight the two have an equal say."""


class Part(NamedTuple):
    """A term, looked up or encoded."""

    vector: np.ndarray
    """[dimension]: of length one, or `PICTURE_WEIGHT` for a picture."""
    text: str | None = None
    entries: tuple[Entry, ...] = ()
    """The picture's copies in the index."""
    outside: bool = False
    """Whether the picture itself is none of them."""
    weight: float = 1.0


class Terms:
    """Makes parts for one version of an index. The model is loaded only if one of them needs it."""

    def __init__(self, snapshot: Snapshot, model: Callable[[], Model]) -> None:
        self._snapshot = snapshot
        self._model = model

    def parts(self, terms: "Iterable[Term] | Term") -> list[Part]:
        """Blank texts, and terms that weigh nothing, are left out."""
        single = isinstance(terms, str | bytes) or not isinstance(terms, Iterable) or _is_pair(terms)
        weighted = map(_weighted, [terms] if single or getattr(terms, "ndim", 0) == 1 else terms)  # type: ignore[arg-type]
        return [self._part(term)._replace(weight=weight) for term, weight in weighted if weight and not _is_blank(term)]

    def text(self, text: str) -> Part:
        return Part(self._model().encode_texts([text], quiet=True)[0], text)

    def vector(self, vector: "ArrayLike") -> Part:
        return Part(unit_vector(vector, self._snapshot.store.dimension))

    def picture(self, picture: Picture) -> Part:
        """A picture that the index holds is not encoded again."""
        catalogue = self._snapshot.store.catalogue
        name = picture.path if isinstance(picture, Hit | Sample) else picture
        named = self._entry(os.fspath(name)) if isinstance(name, str | os.PathLike) else None
        # A hit's path is a fine query even where it names no file, as inside a shard.
        if named and (isinstance(picture, Hit | Sample) or not os.path.exists(absolute(named.sample.path))):  # noqa: PTH110
            return Part(PICTURE_WEIGHT * self._stored(named), entries=(named,))
        source = picture.path if isinstance(picture, Hit) else picture
        digest = _digest(source)
        copies = catalogue.by_digests([digest]) if digest else []
        vector = self._stored(copies[0]) if copies else self._model().encode_images([source])[0]
        return Part(PICTURE_WEIGHT * vector, entries=(*copies, named) if named else (*copies,), outside=not named)

    def _part(self, term: Any) -> Part:
        if isinstance(term, str):
            return self.text(term)
        # A PIL image is told from an array without importing Pillow.
        if isinstance(term, bytes | os.PathLike | Hit | Sample) or hasattr(term, "getexif"):
            return self.picture(term)
        return self.vector(term)

    def _entry(self, path: str) -> Entry | None:
        catalogue = self._snapshot.store.catalogue
        return catalogue.by_path(path) or catalogue.by_path(str(absolute(path)))

    def _stored(self, entry: Entry) -> np.ndarray:
        store = self._snapshot.store  # The catalogue may be ahead of the snapshot's own vectors.
        return unit_vector(store.vectors()[entry.row], store.dimension)


def unit_vector(vector: "ArrayLike", dimension: int) -> np.ndarray:
    """float32 [dimension] of length one, from what a user gave as a vector."""
    try:
        values = np.asarray(vector, dtype=np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise UserError(f"The vector is not a list of numbers; give {dimension} numbers.") from error
    if len(values) != dimension:
        raise UserError(f"The vector has {len(values)} numbers, and the model's have {dimension}; give one of those.")
    length = math.hypot(*values.tolist())  # It cannot overflow.
    if not 0 < length < math.inf:
        raise UserError("The vector is zero or not a number; give one that the model made.")
    return (values / length).astype(np.float32)


def _is_pair(term: object) -> bool:
    return isinstance(term, tuple) and len(term) == 2 and isinstance(term[1], Real) and not isinstance(term[0], Real)


def _is_blank(term: object) -> bool:
    return term is None or (isinstance(term, str) and not term.strip())


def _weighted(term: Any) -> tuple[Any, float]:
    term, weight = term if _is_pair(term) else (term, 1.0)
    if not 0 <= weight <= 1e6:
        raise UserError(f"A term cannot have the weight {weight}; give one from 0 to a million, or avoid the term.")
    return term, float(weight)


def _digest(picture: "PictureLike") -> bytes | None:
    if isinstance(picture, str | os.PathLike):
        picture = Sample(os.fspath(picture), Location(str(absolute(picture))))
    if isinstance(picture, Sample):
        return content_digest(picture)
    return digest_of(picture) if isinstance(picture, bytes) else None
