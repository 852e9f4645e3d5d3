"""Tags: labels that were saved with an index, to filter by."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from mmretrieval.data.parallel import batched
from mmretrieval.encode.model import tokenizable
from mmretrieval.errors import UserError
from mmretrieval.index.filters import Filter
from mmretrieval.index.notes import Notes
from mmretrieval.index.snapshot import Snapshot
from mmretrieval.progress import progress
from mmretrieval.search.classify import PICTURES_AT_ONCE, Classification, Classifier

Revisions = tuple[tuple[str, bytes], ...]


class Tags:
    """Reads a tag's pictures again only after they have changed."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._pictures = lru_cache(4)(self._read_pictures)
        self._counts: tuple[object, Counter[str]] = (None, Counter())

    def pictures(self, tags: Iterable[str]) -> frozenset[bytes] | None:
        """The digests of the pictures that have all these tags, or None if there are no tags to ask for."""
        names = sorted({tags} if isinstance(tags, str) else set(tags))
        if not names:
            return None
        revisions = self._notes.tag_revisions()
        for name in names:
            self._require(name, revisions)
        return self._pictures(tuple((name, revisions[name]) for name in names))

    def counts(self, snapshot: Snapshot) -> dict[str, int]:
        """For each tag, in order, how many different pictures of the index have it."""
        revisions = self._notes.tag_revisions()
        version, counts = self._counts
        if revisions and version != (snapshot.version, revisions):
            live, tagged = set(snapshot.live_rows().tolist()), self._notes.all_tagged()
            rows = snapshot.store.catalogue.rows_of(digest for digest, _ in tagged)
            counts = Counter(tag for digest, tag in tagged if rows.get(digest) in live)
            self._counts = ((snapshot.version, revisions), counts)
        return {tag: counts[tag] for tag in sorted(revisions) if counts[tag]}

    def remove(self, tag: str) -> None:
        self._require(tag, self._notes.tag_revisions())
        self._notes.remove_tag(tag)

    def _read_pictures(self, revisions: Revisions) -> frozenset[bytes]:
        return frozenset.intersection(*(self._notes.tagged(tag) for tag, _ in revisions))

    @staticmethod
    def _require(tag: str, known: dict[str, bytes]) -> None:
        if tag not in known:
            fix = f"it has {', '.join(sorted(known)[:20])}" if known else "make some with classify --index --save-tags"
            raise UserError(f"The index has no tag {tag!r}; {fix}.")


def classify_stored(
    snapshot: Snapshot, classifier: Classifier, filter: Filter, top: int, save_to: Notes | None
) -> list[Classification]:
    """A row for each file that passes the filter. Its labels can be saved as its tags."""
    names = dict(zip(classifier.labels, tokenizable(classifier.labels), strict=True))
    results: list[Classification] = []
    tags: dict[bytes, Sequence[str]] = {}
    live = progress("Classifying", snapshot.live_rows(filter).tolist(), unit="pictures")
    for rows in batched(live, PICTURES_AT_ONCE):
        entries = snapshot.store.catalogue.by_rows(rows, filter.condition())
        vectors = snapshot.vectors[[entry.row for entry in entries]]
        found = classifier.rows((entry.sample.path for entry in entries), vectors, top)
        results += found
        if save_to:
            for entry, row in zip(entries, found, strict=True):
                tags[entry.digest] = [names[label] for label in row.labels]
    if save_to:
        save_to.set_tags(names.values(), tags)
    return results
