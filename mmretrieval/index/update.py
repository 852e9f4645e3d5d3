"""Building an index, and bringing it up to date with its sources."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmretrieval.data import embeddings
from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples, source_parts
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.files import StrPath
from mmretrieval.index import neighbours
from mmretrieval.index.catalogue import Catalogue
from mmretrieval.index.ingest import States, add_embeddings, add_pictures
from mmretrieval.index.store import Store
from mmretrieval.index.writer import open_writer
from mmretrieval.models.names import DEFAULT_MODEL

log = logging.getLogger(__name__)

_FEW = 20
"""So many pictures may always vanish from a source without anyone being asked."""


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
) -> IndexReport:
    """Builds the index, or brings it in step with these sources. Pictures from its other sources stay.

    An existing index uses its own model. If most of a source's pictures have vanished, they leave only with `prune`.
    """
    folder, skips = Path(index).expanduser().absolute(), Skips()
    parts = source_parts(source)
    ready_made = [part for part in parts if embeddings.is_embeddings(Path(part))]
    listed = {part: read_samples(part, skips) for part in parts if part not in ready_made}
    if model is None and Store.exists(folder):
        with closing(Store(folder)) as store:
            model = Model.from_checkpoint(store.checkpoint(), device=device, exact=exact)
    elif model is None:
        model = embeddings.model_name(Path(ready_made[0])) if ready_made else DEFAULT_MODEL
    loaded = load_model(model, device=device, exact=exact)
    for part in ready_made:
        embeddings.require_model(Path(part), loaded.name, loaded.checkpoint.fingerprint, loaded.dimension)

    with open_writer(folder, loaded) as writer:
        catalogue = writer.store.catalogue
        before = {part: catalogue.states(part) for part in parts}
        known = {path: state for states in before.values() for path, state in states.items()}
        add_pictures(writer, listed, known, loaded, skips)
        present = {part: {sample.path for sample in samples} for part, samples in listed.items()}
        present |= {part: add_embeddings(writer, Path(part), known, skips) for part in ready_made}
        writer.commit()

        removed = sum(_remove_vanished(catalogue, part, before[part], present[part], skips, prune) for part in parts)
        _record_skips(catalogue, present, skips)
        neighbours.refresh(writer.store)
        skips.finish(sum(len(paths - skips.reasons.keys()) for paths in present.values()))
        return IndexReport(catalogue.picture_count(), writer.new_vectors, removed, skips.reasons)


def _remove_vanished(
    catalogue: Catalogue, source: str, before: States, present: set[str], skips: Skips, prune: bool
) -> int:
    """Removes pictures that are gone or no longer readable, but not those in a folder that could not be listed."""
    unlisted = tuple(path + os.sep for path in skips.reasons.keys() - present)
    gone = [path for path in before if path in skips.reasons or not (path in present or path.startswith(unlisted))]
    if not prune and len(gone) > _FEW and catalogue.count_lost(gone) > max(_FEW, len(before) / 2):
        log.warning(
            "%s of the %s pictures from %s are missing, as if a drive were offline, so they stay in the index; "
            "run again with --prune to remove them.",
            *(f"{len(gone):,}", f"{len(before):,}", source),
        )
        return 0
    catalogue.remove(gone)
    return len(gone)


def _record_skips(catalogue: Catalogue, present: dict[str, set[str]], skips: Skips) -> None:
    def source_of(path: str) -> str:
        owners = (source for source, paths in present.items() if path in paths or source in path)
        return next(owners, next(iter(present)))

    catalogue.set_skipped(present, [(path, source_of(path), why) for path, why in skips.reasons.items()])
