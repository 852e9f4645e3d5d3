"""An index as the page and the API use it: requests in, answers out."""

import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from mmretrieval.data.sample import Sample
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.search.classify import Classifier
from mmretrieval.search.hits import Hit
from mmretrieval.search.query import Index
from mmretrieval.search.terms import PICTURE_WEIGHT
from mmretrieval.web.folders import as_stored, list_folders
from mmretrieval.web.messages import (
    Choices,
    ClassifyAnswer,
    ClassifyRequest,
    EmbedAnswer,
    EmbedRequest,
    Health,
    Indexing,
    MarkRequest,
    PictureRequest,
    SearchAnswer,
    SearchRequest,
    as_results,
    legible,
)
from mmretrieval.web.thumbnails import decoding

T = TypeVar("T")


class NoSuchPictureError(UserError):
    """An id that the index does not hold, perhaps not any more."""


class Library:
    """Any number of threads may use one. Where a method takes a `home`, that is whose id the request's `like` is."""

    def __init__(self, name: str, index: Index, indexing: Callable[[], Indexing | None] = lambda: None) -> None:
        self.name = legible(name)
        self._index = index
        self._indexing = indexing
        self._classifier = lru_cache(16)(_classifier)
        self.examples = self._kept(index.example_queries)
        self._count = self._kept(index.__len__)
        self._folders = self._kept(lambda: list_folders(index.folders()))
        self._duplicates = self._kept(index.duplicates)
        self._comparing = threading.Lock()

    @property
    def fingerprint(self) -> str:
        return self._index.model.checkpoint.fingerprint

    def warm_up(self) -> None:
        self._index.model.warm_up()
        self.examples()

    def health(self) -> Health:
        # In this order, a finished run never comes with the count from before its end.
        indexing, count, model = self._indexing(), self._count(), self._index.model
        return Health(
            name=self.name,
            count=count,
            model=model.name,
            dimension=model.dimension,
            answers_text=model.spec.answers_text,
            indexing=indexing,
        )

    def choices(self) -> Choices:
        return Choices(folders=self._folders(), tags=list(self._index.tags()))

    def browse(self, request: SearchRequest) -> SearchAnswer:
        """The first pictures that pass the filters."""
        return SearchAnswer(hits=as_results(self._index.browse(request.top, **_filters(request))))

    def search(self, request: SearchRequest, home: "Library | None" = None) -> SearchAnswer:
        picture = self._picture(request, home)
        with nullcontext() if picture is None else decoding:
            hits = self._index.search(
                request.text,
                image=picture,
                like=[] if request.vector is None else [(np.array(request.vector), PICTURE_WEIGHT)],
                avoid=request.avoid,
                marks=request.marks,
                top=request.top,
                **_filters(request),
            )
        return SearchAnswer(hits=as_results(hits), notices=hits.notices, good_match=hits.good_match)

    def mark(self, request: MarkRequest) -> None:
        self._index.mark(self._marked(request.query), self.hit(request.id), request.good)

    def marks(self, query: str | int) -> dict[int, bool]:
        return self._index.marks(self._marked(query))

    def without_copies(self, picture_ids: Iterable[int]) -> list[int]:
        hits = filter(None, map(self._index.hit, picture_ids))
        return list({frozenset((hit.path, *hit.copies)): hit.id for hit in hits}.values())

    def duplicates(self) -> list[list[Hit]]:
        """It can take minutes, in which others must not pile up and use all of the server's threads."""
        if not self._comparing.acquire(blocking=False):
            raise UserError("The search for duplicates is under way; open this tab again in a while.")
        try:
            return self._duplicates()
        finally:
            self._comparing.release()

    def classify(self, request: ClassifyRequest, home: "Library | None" = None) -> ClassifyAnswer:
        picture, model = self._picture(request, home), self._index.model
        source = (home or self).sample(picture.id) if isinstance(picture, Hit) else picture
        vector = request.vector if source is None else self.encode(source)
        if vector is None:
            raise UserError("There is nothing to classify; give a picture.")
        guesses = self._classifier(model, tuple(request.labels), tuple(request.templates)).rank(vector, request.top)
        return ClassifyAnswer(guesses=guesses, notices=model.caveats([*request.labels, *request.templates]))

    def embed(self, request: EmbedRequest) -> EmbedAnswer:
        model = self._index.model
        return EmbedAnswer(
            texts=model.encode_texts(request.texts, quiet=True).tolist() if request.texts else [],
            images=[self.encode(image) for image in request.images],
            notices=model.caveats(request.texts),
        )

    def encode(self, picture: bytes | Sample) -> list[float]:
        with decoding:
            return self._index.model.encode_images([picture])[0].tolist()

    def hit(self, picture_id: int) -> Hit:
        return _found(self._index.hit(picture_id), picture_id)

    def sample(self, picture_id: int) -> Sample:
        return _found(self._index.sample(picture_id), picture_id)

    def _picture(self, request: PictureRequest, home: "Library | None") -> bytes | Hit | None:
        if sum(part is not None for part in (request.image, request.like, request.vector)) > 1:
            raise UserError("There is more than one picture; give only one of image, like and vector.")
        return request.image if request.like is None else (home or self).hit(request.like)

    def _marked(self, query: str | int) -> str | Hit:
        return query if isinstance(query, str) else self.hit(query)

    def _kept(self, compute: Callable[[], T]) -> Callable[[], T]:
        """A function that computes again only once the index has changed."""
        by_version = lru_cache(1)(lambda _: compute())
        return lambda: by_version(self._index.version)


class Libraries(list[Library]):
    """What a server shows: one library, or two side by side."""

    @property
    def first(self) -> Library:
        return self[0]

    def named(self, name: str | None) -> Library:
        for library in self:
            if not name or name == library.name:
                return library
        raise UserError(f"There is no index named {name!r:.60} here; use {' or '.join(each.name for each in self)}.")


def _classifier(model: Model, labels: tuple[str, ...], templates: tuple[str, ...]) -> Classifier:
    return Classifier(labels, templates=templates, model=model)


def _filters(request: SearchRequest) -> dict[str, Any]:
    return {
        "folder": request.folder and as_stored(request.folder),
        **request.model_dump(mode="json", include={"since", "until", "tags"}),
    }


def _found(picture: T | None, picture_id: int) -> T:
    if picture is None:
        raise NoSuchPictureError(f"The index has no picture with the id {picture_id}; search again.")
    return picture
