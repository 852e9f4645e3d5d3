"""Writing a new generation while the old one serves: to leave out unused vectors, or for another model."""

import os
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute, sqlite_uri
from mmretrieval.index import layout
from mmretrieval.index.building import refresh
from mmretrieval.index.catalogue import READY_MADE, Entry
from mmretrieval.index.ingest import is_intact
from mmretrieval.index.report import IndexReport
from mmretrieval.index.store import Store
from mmretrieval.index.tuning_texts import text_queries
from mmretrieval.index.vanished import FEW
from mmretrieval.index.writer import locked, writing
from mmretrieval.progress import progress

_ROWS_AT_ONCE = 100_000
_COPY = (
    "DELETE FROM pictures",
    "DELETE FROM skipped",
    "DELETE FROM sqlite_sequence",
    "INSERT INTO sqlite_sequence SELECT * FROM old.sqlite_sequence",
    "INSERT INTO skipped SELECT * FROM old.skipped",
    """INSERT INTO pictures SELECT id, path, source, new.row, stamp, file, offset, size, taken, details
       FROM old.pictures CROSS JOIN old.vectors USING (row) CROSS JOIN main.vectors AS new USING (digest)""",
)


def compact_index(index: StrPath) -> int:
    """Erases the vectors of pictures that have left the index, and returns their number."""
    folder = absolute(index)
    layout.require_index(folder)
    with locked(folder), closing(Store(folder)) as old:
        if unused := old.catalogue.unused_count():
            compact(old, Model.from_checkpoint(old.checkpoint()))
        return unused


def compact(old: Store, model: Model) -> None:
    """Needs the writer's lock."""
    vectors, used = old.vectors(), "SELECT digest, row FROM vectors WHERE row IN ({})"
    with closing(old.create_alike()) as new:
        for rows in batched(_used_rows(old, "Compacting"), _ROWS_AT_ONCE):
            new.append({digest: vectors[row] for digest, row in old.catalogue.query_each(used, rows)})
        _finish(old, new, model, {})
        new.publish(draft=layout.read_pointer(old.folder).draft)


def change_model(
    index: StrPath, model: ModelLike, *, device: str | None = None, exact: bool = False, prune: bool = False
) -> IndexReport:
    """Embeds an index's pictures with another model. Searches use the old one until all are done.

    An interrupted change carries on where it stopped. If more than a few pictures are out of reach, it waits for them
    unless `prune` is set.
    """
    folder, skips = absolute(index), Skips()
    layout.require_index(folder)
    with locked(folder), closing(Store(folder)) as old:
        if old.catalogue.entries("stamp = ? LIMIT 1", READY_MADE):
            raise UserError(
                f"The index {folder} holds imported vectors; "
                "run embed with the new model, and index its output in a new folder."
            )
        loaded, before = load_model(model, device=device, exact=exact), old.catalogue.picture_count()
        if loaded.checkpoint.fingerprint == old.fingerprint:
            old.publish()  # It gives up any unfinished change.
            return IndexReport(before, 0, 0, {})
        with closing(_draft(old, loaded)) as new:
            embedded = _embed(old, new, loaded, skips)
            lost = _lost(old, new, skips)
            if not prune and len(lost) > min(FEW, before / 2):
                raise UserError(
                    f"{len(lost):,} of the {before:,} pictures are missing or have changed, so the index keeps its "
                    "model; connect their drive or run index, and then run this again, or add --prune to drop them."
                )
            _finish(old, new, loaded, lost)
            new.publish()
            return IndexReport(before - len(lost), embedded, len(lost), lost)


def _draft(old: Store, model: Model) -> Store:
    if name := layout.read_pointer(old.folder).draft:
        with closing(Store(old.folder, name)) as begun:
            if begun.fingerprint == model.checkpoint.fingerprint:
                return Store(old.folder, name)
    new = Store.create(old.folder, model.checkpoint, model.dimension)
    old.publish(draft=new.home.name)
    return new


def _embed(old: Store, new: Store, model: Model, skips: Skips) -> int:
    """Gives the new store a vector for each picture that is still as it was indexed, from any one of its copies."""
    sent: dict[str, bytes] = {}

    def pending() -> Iterator[Sample]:
        for rows in batched(_used_rows(old, "Embedding"), 64):
            entries = old.catalogue.by_rows(rows)
            done = set(new.catalogue.rows_of(entry.digest for entry in entries))
            for entry in entries:
                if entry.digest not in done and is_intact(entry):
                    done.add(entry.digest)
                    sent[entry.sample.path] = entry.digest
                    yield entry.sample

    model.warm_up()
    with writing(new) as writer:
        for sample, vector in model.stream_samples(pending(), skips):
            writer.add([], {sent.pop(sample.path): vector})
    return writer.new_vectors


def _lost(old: Store, new: Store, skips: Skips) -> dict[str, str]:
    """The pictures that have no vector in the new store, each with the reason."""
    lost: list[Entry] = []
    for rows in batched(_used_rows(old, "Checking"), _ROWS_AT_ONCE):
        digests = dict(old.catalogue.query_each("SELECT digest, row FROM vectors WHERE row IN ({})", rows))
        lost += old.catalogue.by_digests(digests.keys() - new.catalogue.rows_of(digests).keys())
    return {entry.sample.path: skips.reasons.get(entry.sample.path, "it is missing or has changed") for entry in lost}


def _finish(old: Store, new: Store, model: Model, lost: dict[str, str]) -> None:
    """Copies the pictures whose vectors the new store has, with their ids, and builds its FAISS file."""
    new.catalogue.query("PRAGMA cache_spill = ON")  # Nobody reads it yet, and it may not fit in memory.
    new.catalogue.query("ATTACH ? AS old", sqlite_uri(old.catalogue.file, "mode=ro"))
    with new.catalogue.transaction() as db:
        for statement in _COPY:
            db.execute(statement)
        db.executemany(
            "INSERT OR REPLACE INTO skipped SELECT path, source, ?, FALSE FROM old.pictures WHERE path = ?",
            ((why.encode(errors="replace").decode(), os.fsencode(path)) for path, why in lost.items()),
        )
    new.catalogue.query("DETACH old")
    refresh(new, lambda: text_queries(model, new.catalogue.sources()))


def _used_rows(store: Store, title: str) -> Iterator[int]:
    return map(int, progress(title, np.unique(store.catalogue.numbers("row")), unit="pictures"))
