"""Building an index, and bringing it up to date with its sources."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmretrieval.data import embeddings
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import EmptySourceError, Source, read_samples, source_parts
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.files import StrPath, absolute
from mmretrieval.index import neighbours
from mmretrieval.index.catalogue import Catalogue
from mmretrieval.index.ingest import add_embeddings, add_pictures
from mmretrieval.index.store import Store
from mmretrieval.index.vanished import remove_vanished
from mmretrieval.index.writer import open_writer
from mmretrieval.models.names import DEFAULT_MODEL


@dataclass(frozen=True)
class IndexReport:
    count: int
    embedded: int
    removed: int
    skipped: dict[str, str]


def update_index(
    source: Source,
    index: StrPath,
    *,
    model: ModelLike | None = None,
    device: str | None = None,
    exact: bool = False,
    prune: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> IndexReport:
    """Builds the index, or brings it in step with these sources. Pictures from its other sources stay.

    An existing index uses its own model. A source that looks offline keeps its pictures, unless `prune` is set.
    """
    folder, skips = absolute(index), Skips()
    parts = source_parts(source)
    ready_made = [part for part in parts if embeddings.is_embeddings(Path(part))]
    prunable: set[str] = set()
    if Store.exists(folder):
        with closing(Store(folder)) as store:
            prunable = set(store.catalogue.sources() if prune else ())
            model = model or Model.from_checkpoint(store.checkpoint(), device=device, exact=exact)
    listed = {part: _list(part, skips, may_be_empty=part in prunable) for part in parts if part not in ready_made}
    if model is None:
        model = embeddings.model_name(Path(ready_made[0])) if ready_made else DEFAULT_MODEL
    loaded = load_model(model, device=device, exact=exact)
    for part in ready_made:
        embeddings.require_model(Path(part), loaded.name, loaded.checkpoint.fingerprint, loaded.dimension)

    with open_writer(folder, loaded) as writer:
        catalogue = writer.store.catalogue
        before = {part: catalogue.states(part) for part in parts}
        known = {path: state for states in before.values() for path, state in states.items()}
        add_pictures(writer, listed, known, loaded, skips, on_progress or (lambda done, total: None))
        present = {part: {sample.path for sample in samples} for part, samples in listed.items()}
        present |= {part: add_embeddings(writer, Path(part), known, skips) for part in ready_made}
        writer.commit()

        found = set().union(*present.values())
        removed = sum(remove_vanished(catalogue, part, before[part], found, skips, prune=prune) for part in parts)
        _record_skips(catalogue, present, skips)
        neighbours.refresh(writer.store)
        if found:
            skips.finish(len(found - skips.reasons.keys()))
        return IndexReport(catalogue.picture_count(), writer.new_vectors, removed, skips.reasons)


def _list(part: str, skips: Skips, *, may_be_empty: bool) -> list[Sample]:
    try:
        return read_samples(part, skips)
    except EmptySourceError:
        if may_be_empty:
            return []
        raise


def _record_skips(catalogue: Catalogue, present: dict[str, set[str]], skips: Skips) -> None:
    def source_of(path: str) -> str:
        owners = (source for source, paths in present.items() if path in paths or path.startswith(source + os.sep))
        return next(owners, next(iter(present)))

    catalogue.set_skipped(present, [(path, source_of(path), why) for path, why in skips.reasons.items()])
