"""From a picture to the library's captions."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmretrieval.cache import GIB, UnwritableCacheError, cached
from mmretrieval.data.storage import digest_of
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.files import sqlite_uri
from mmretrieval.index import exact
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.filters import Condition
from mmretrieval.index.snapshot import Snapshot

CANDIDATES = 1000
"""An index stores no vectors of captions, and encoding them all could take longer than indexing did."""

_CAPTIONED = Condition("json_extract(details, '$.captions') IS NOT NULL")


@dataclass(frozen=True)
class CaptionHit:
    caption: str
    score: float
    """The cosine between the caption and the query picture."""
    id: int
    path: str
    """Those of the picture that has this caption."""


def search_captions(snapshot: Snapshot, model: Model, query: np.ndarray, top: int, candidates: int) -> list[CaptionHit]:
    """The best for a unit vector [dimension] among the captions of the pictures that are most like it."""
    owners = _nearby_captions(snapshot, query, max(candidates, top))
    if not owners:
        raise UserError("No picture in this index has a caption; index a source with captions, such as shards.")
    captions = list(owners)
    scores, places = exact.best(_caption_vectors(model, captions) @ query, np.arange(len(captions)), top)
    best = zip(scores.tolist(), (captions[place] for place in places), strict=True)
    return [CaptionHit(text, score, owners[text].id, owners[text].sample.path) for score, text in best]


def _nearby_captions(snapshot: Snapshot, query: np.ndarray, count: int) -> dict[str, Entry]:
    catalogue = snapshot.store.catalogue
    rows = np.flatnonzero(catalogue.row_mask(_CAPTIONED, len(snapshot.vectors)))
    _, rows = exact.best(exact.cosines(snapshot.vectors, query, rows), rows, count)
    rank = {row: place for place, row in enumerate(rows.tolist())}
    owners: dict[str, Entry] = {}
    for entry in sorted(catalogue.by_rows(list(rank)), key=lambda entry: rank[entry.row]):
        if len(owners) >= count:
            break
        for caption in entry.sample.captions:
            owners.setdefault(caption, entry)
    return owners


def _caption_vectors(model: Model, captions: Sequence[str]) -> np.ndarray:
    """[captions, dimension]. Each is encoded once for a model, and then comes from the cache."""
    try:
        db = cached("captions", model.checkpoint.fingerprint, _create, _connect, limit=GIB)
    except UnwritableCacheError:
        return model.encode_texts(captions)
    keys = {digest_of(caption.encode(errors="surrogatepass")): caption for caption in captions}
    with closing(db):
        known = {key: row[0] for key in keys for row in db.execute("SELECT vector FROM texts WHERE key = ?", (key,))}
        missing = [key for key in keys if key not in known]
        if missing:
            new = dict(
                zip(missing, map(np.ndarray.tobytes, model.encode_texts(map(keys.__getitem__, missing))), strict=True)
            )
            with suppress(sqlite3.OperationalError), db:  # A full or read-only cache still serves.
                db.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", new.items())
            known |= new
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])


def _create(entry: Path) -> None:
    with closing(sqlite3.connect(entry)) as db:
        db.execute("CREATE TABLE texts (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")


def _connect(entry: Path) -> sqlite3.Connection:
    try:
        db = sqlite3.connect(sqlite_uri(entry, "mode=rw"), uri=True, timeout=60)
        db.execute("SELECT 1 FROM texts LIMIT 0")
    except sqlite3.DatabaseError as error:
        raise ValueError("missing or damaged") from error
    return db
