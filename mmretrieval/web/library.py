"""An index as the page and the API use it: requests in, answers out."""

import threading
from contextlib import nullcontext
from functools import lru_cache

import numpy as np

from mmretrieval.data.parallel import core_count
from mmretrieval.data.sample import Sample
from mmretrieval.errors import UserError
from mmretrieval.search.classify import Classifier
from mmretrieval.search.query import Index
from mmretrieval.web.messages import (
    ClassifyAnswer,
    ClassifyRequest,
    EmbedAnswer,
    EmbedRequest,
    Health,
    PictureRequest,
    Result,
    SearchAnswer,
    SearchRequest,
)
from mmretrieval.web.thumbnails import Rendition


class NoSuchPictureError(UserError):
    """An id that the index does not hold, perhaps not any more."""


class Library:
    """Any number of threads may use one."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._model = index.model
        # A decoded picture can take a gigabyte, and more of them at once than there are cores gains nothing.
        self._decoding = threading.BoundedSemaphore(core_count())
        self._classifier = lru_cache(16)(
            lambda labels, templates: Classifier(labels, templates=templates, model=self._model)
        )

    def health(self) -> Health:
        return Health(count=len(self._index), model=self._model.name, dimension=self._model.dimension)

    def browse(self, count: int) -> SearchAnswer:
        """The first pictures, which have no score."""
        hits = [
            Result(id=number, path=sample.path, captions=list(sample.captions), label=sample.label)
            for number, sample in self._index.first(count).items()
        ]
        return SearchAnswer(hits=hits)

    def search(self, request: SearchRequest) -> SearchAnswer:
        picture = self._picture(request)
        with nullcontext() if picture is None else self._decoding:
            hits = self._index.search(request.text, image=picture, vector=request.vector, top=request.top)
        results = [Result.model_validate(hit, from_attributes=True) for hit in hits]
        return SearchAnswer(hits=results, notices=self._model.caveats([request.text]))

    def classify(self, request: ClassifyRequest) -> ClassifyAnswer:
        picture = self._picture(request)
        vector = self._given_vector(request.vector) if picture is None else self._encode(picture)
        guesses = self._classifier(tuple(request.labels), tuple(request.templates)).rank(vector, request.top)
        return ClassifyAnswer(guesses=guesses, notices=self._model.caveats([*request.labels, *request.templates]))

    def embed(self, request: EmbedRequest) -> EmbedAnswer:
        return EmbedAnswer(
            texts=self._model.encode_texts(request.texts).tolist(),
            images=[self._encode(image).tolist() for image in request.images],
            notices=self._model.caveats(request.texts),
        )

    def sample(self, picture_id: int) -> Sample:
        if sample := self._index.sample(picture_id):
            return sample
        raise NoSuchPictureError(f"The index has no picture with the id {picture_id}; search again.")

    def jpeg(self, rendition: Rendition) -> bytes:
        with self._decoding:
            return rendition.jpeg()

    def _picture(self, request: PictureRequest) -> bytes | Sample | None:
        if sum(part is not None for part in (request.image, request.like, request.vector)) > 1:
            raise UserError("There is more than one picture; give only one of image, like and vector.")
        return request.image if request.like is None else self.sample(request.like)

    def _given_vector(self, vector: list[float] | None) -> np.ndarray:
        if vector is None:
            raise UserError("There is nothing to classify; give a picture.")
        length = np.linalg.norm(vector)
        if len(vector) != self._model.dimension or not 0 < length < np.inf:
            raise UserError(f"The vector does not fit; give {self._model.dimension} numbers, not all zero.")
        return np.divide(vector, length)

    def _encode(self, picture: bytes | Sample) -> np.ndarray:
        with self._decoding:
            return self._model.encode_images([picture])[0]
