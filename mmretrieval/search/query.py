"""An index, open for questions."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

from mmretrieval.data.sample import Sample
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.encode.subjects import load_subjects
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.filters import Filter
from mmretrieval.index.notes import Notes, Query
from mmretrieval.index.reader import Reader
from mmretrieval.index.store import Store
from mmretrieval.search import captions, matching
from mmretrieval.search.classify import MIN_FIT, Classification, Classifier
from mmretrieval.search.hits import Hit, Results, make_hits
from mmretrieval.search.marks import MarksReport, export_marks, text_key
from mmretrieval.search.ranking import Search
from mmretrieval.search.tags import Tags, classify_stored
from mmretrieval.search.terms import Picture, Term, Terms, unit_vector

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_EXAMPLE_PICTURES = 1000


class Index:
    """Several threads may use one at once, and they see what is indexed meanwhile.

    `folder`, `since`, `until` and `where` mean the same for every method: see `Filter`.
    """

    def __init__(self, reader: Reader, model: Model | None, device: str | None, exact: bool) -> None:
        self._reader = reader
        self._notes = Notes(reader.store.folder)
        self._tags = Tags(self._notes)
        self._loaded = (reader.store.fingerprint, model) if model else None
        self._load = partial(Model.from_checkpoint, device=device, exact=exact)
        self._loading = threading.Lock()
        self._subjects = lru_cache(1)(load_subjects)

    @classmethod
    def open(
        cls, folder: StrPath, *, model: ModelLike | None = None, device: str | None = None, exact: bool = False
    ) -> Self:
        """Opens an index with the model that it remembers. A `model` given here must be that same one."""
        reader = Reader(folder)
        # The CPU engine answers a query long before torch could be imported and a GPU woken.
        device = "cpu" if device in (None, "auto") else device
        loaded = None if model is None else load_model(model, device=device, exact=exact)
        if loaded:
            reader.store.require_model(loaded.checkpoint)
        return cls(reader, loaded, device, exact)

    def __len__(self) -> int:
        return self._reader.snapshot().count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._notes.close()

    @property
    def model(self) -> Model:
        """The one that made the vectors. It is another once a change of model has finished."""
        return self._model_of(self._reader.store)

    @property
    def version(self) -> str:
        """Changes whenever the pictures or the model do."""
        return self._reader.snapshot().version

    def info(self) -> dict[str, Any]:
        return self._reader.snapshot().describe()

    def folders(self) -> dict[str, int]:
        """Each folder and shard, with the number of pictures at or below it."""
        return self._reader.snapshot().folders()

    def tags(self) -> dict[str, int]:
        """Each tag, with the number of different pictures that have it."""
        return self._tags.counts(self._reader.snapshot())

    def remove_tag(self, tag: str) -> None:
        self._tags.remove(tag)

    def search(
        self,
        text: str | None = None,
        *,
        image: "Picture | None" = None,
        vector: "ArrayLike | None" = None,
        like: "Iterable[Term]" = (),
        avoid: "Iterable[Term]" = (),
        top: int = 10,
        folder: str | None = None,
        since: str | None = None,
        until: str | None = None,
        where: Mapping[str, str] | None = None,
        tags: Iterable[str] = (),
        marks: bool = True,
    ) -> Results:
        """The best matches, without the query's own pictures. All that is given counts equally, unless it has a weight.

        In `like` and `avoid`, a `str` is a text; a `Path`, a file's bytes, a PIL image or a `Hit` is a picture; an
        array is a vector; and `(term, weight)` weights any of them. The marks of the first term refine the search.
        """
        _require_count(top)
        filter, within = Filter(folder, since, until, where or {}), self._tags.pictures(tags)
        snapshot = self._reader.snapshot()
        model = partial(self._model_of, snapshot.store)
        terms = Terms(snapshot, model)
        liked = terms.parts([text or ""])
        liked += [] if image is None else [terms.picture(image)]
        liked += [] if vector is None else [terms.vector(vector)]
        search = Search(liked + terms.parts(like), terms.parts(avoid), filter, within, marks)
        results = search.run(snapshot, self._notes, lambda: self._subjects(model()), top)
        if texts := [part.text for part in (*search.liked, *search.avoided) if part.text]:
            results.notices[:0] = model().caveats(texts)
        return results

    def search_captions(
        self, image: "Picture", top: int = 10, *, candidates: int = captions.CANDIDATES
    ) -> list[captions.CaptionHit]:
        """The captions that fit a picture best, out of the `candidates` that belong to the most similar pictures."""
        _require_count(top)
        snapshot = self._reader.snapshot()
        model = self._model_of(snapshot.store)
        query = unit_vector(Terms(snapshot, lambda: model).picture(image).vector, model.dimension)
        return captions.search_captions(snapshot, model, query, top, candidates)

    def browse(
        self,
        count: int,
        *,
        folder: str | None = None,
        since: str | None = None,
        until: str | None = None,
        where: Mapping[str, str] | None = None,
        tags: Iterable[str] = (),
    ) -> list[Hit]:
        """The first pictures that were indexed, to show where there is no query."""
        _require_count(count)
        filter, within = Filter(folder, since, until, where or {}), self._tags.pictures(tags)
        pictures = self._reader.snapshot().first(count, filter=filter, within=within)
        return make_hits([(None, copies) for copies in pictures], self._notes)

    def hit(self, picture_id: int) -> Hit | None:
        """The picture with this `id`, with no score."""
        catalogue = self._reader.store.catalogue
        if not (entry := catalogue.by_id(picture_id)):
            return None
        copies = [copy for copy in catalogue.by_rows([entry.row]) if copy.id != entry.id]
        return make_hits([(None, [entry, *copies])], self._notes)[0]

    def sample(self, picture_id: int) -> Sample | None:
        """The picture with this `id`, which `read_picture` reads even from inside a shard."""
        entry = self._reader.store.catalogue.by_id(picture_id)
        return entry.sample if entry else None

    def example_queries(self, count: int = 6) -> list[str]:
        """Up to `count` everyday texts that this library has good matches for. None if the model reads no text."""
        snapshot = self._reader.snapshot()
        model, rows = self._model_of(snapshot.store), snapshot.live_rows()
        if not model.spec.answers_text:
            return []
        pictures = snapshot.vectors[rows[:: len(rows) // _EXAMPLE_PICTURES + 1]]
        return matching.example_queries(self._subjects(model), pictures, count)

    def mark(self, query: str | Hit, picture: Hit | int, good: bool | None) -> None:
        """Records that a picture is a good or a bad result for a text, or for another picture. None takes that back."""
        key, digest = self._query_key(query), self._entry(picture).digest
        if key == digest:
            raise UserError("A picture is no result of its own search; mark another one.")
        self._notes.set_mark(key, digest, good)

    def marks(self, query: str | Hit) -> dict[int, bool]:
        """By `id`, whether each marked picture is good."""
        marks = self._notes.marks(self._query_key(query))
        return {entry.id: marks[entry.digest] for entry in self._reader.store.catalogue.by_digests(marks)}

    def export_marks(self, out: StrPath) -> MarksReport:
        """Writes the marks into a new folder, as a table of triplets that `train` takes."""
        return export_marks(self._reader.snapshot(), self._notes, out)

    def duplicates(
        self,
        threshold: float | None = None,
        *,
        folder: str | None = None,
        since: str | None = None,
        until: str | None = None,
        where: Mapping[str, str] | None = None,
    ) -> list[list[Hit]]:
        """Groups of files that show the same picture, largest first. A score is the cosine to the group's first.

        Similar pictures are read, and their pixels decide. With a `threshold`, that cosine alone decides.
        """
        from mmretrieval.search.duplicates import find_duplicates

        groups = find_duplicates(self._reader.snapshot(), threshold, Filter(folder, since, until, where or {}))
        hits = iter(make_hits([(score, [entry]) for group in groups for score, entry in group], self._notes))
        return [[next(hits) for _ in group] for group in groups]

    def classify(
        self,
        labels: Sequence[str],
        *,
        templates: Sequence[str] | None = None,
        top: int = 3,
        multi_label: bool = False,
        allow_none: bool = False,
        min_fit: float = MIN_FIT,
        save_tags: bool = False,
        folder: str | None = None,
        since: str | None = None,
        until: str | None = None,
        where: Mapping[str, str] | None = None,
    ) -> list[Classification]:
        """A row for each file, from its stored vector. See `Classifier`. `save_tags` makes its labels its tags."""
        filter, snapshot = Filter(folder, since, until, where or {}), self._reader.snapshot()
        model = self._model_of(snapshot.store)
        classifier = Classifier(
            labels, templates=templates, model=model, multi_label=multi_label, allow_none=allow_none, min_fit=min_fit
        )
        return classify_stored(snapshot, classifier, filter, top, self._notes if save_tags else None)

    def _model_of(self, store: Store) -> Model:
        with self._loading:
            if not self._loaded or self._loaded[0] != store.fingerprint:
                self._loaded = store.fingerprint, self._load(store.checkpoint())
            return self._loaded[1]

    def _query_key(self, query: str | Hit) -> Query:
        if not isinstance(query, str):
            return self._entry(query).digest
        if not query.strip():
            raise UserError("Marks belong to a search; give its text or its picture.")
        return text_key(query)

    def _entry(self, picture: Hit | int) -> Entry:
        catalogue = self._reader.store.catalogue
        # A hit goes by its path, because it may come from another index of the same library.
        entry = catalogue.by_path(picture.path) if isinstance(picture, Hit) else catalogue.by_id(picture)
        if not entry:
            raise UserError(f"The index has no picture {getattr(picture, 'path', picture)} any more; search again.")
        return entry


def _require_count(top: int) -> None:
    if top < 1:
        raise UserError(f"Cannot return {top} results; ask for at least one.")
