"""Building an index, and bringing it up to date with its sources."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mmretrieval.data import embeddings
from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples, source_parts
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath
from mmretrieval.index import neighbours
from mmretrieval.index.catalogue import Catalogue
from mmretrieval.index.ingest import States, add_embeddings, add_pictures
from mmretrieval.index.store import Store
from mmretrieval.index.writer import Writer, sole_writer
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
    if model is None and not Store.exists(folder):
        model = _model_of(ready_made[0]) if ready_made else DEFAULT_MODEL
    chosen = None if model is None else load_model(model, device=device, exact=exact)

    with sole_writer(folder):
        store = (
            Store.create(folder, chosen.checkpoint, chosen.dimension)
            if chosen and not Store.exists(folder)
            else Store(folder)
        )
        with closing(store.catalogue) as catalogue:
            if chosen:
                store.require_model(chosen.name, chosen.checkpoint.fingerprint)
            for record in filter(None, (embeddings.read_model(Path(part)) for part in ready_made)):
                store.require_model(record["model"], record["fingerprint"])

            @cache
            def own_model() -> Model:
                return chosen or Model.from_checkpoint(store.checkpoint(), device=device, exact=exact)

            before = {part: catalogue.states(part) for part in parts}
            present = {part: {sample.path for sample in samples} for part, samples in listed.items()}
            writer = Writer(store)
            try:
                known = {path: state for states in before.values() for path, state in states.items()}
                add_pictures(writer, listed, known, own_model, skips)
                for part in ready_made:
                    present[part] = add_embeddings(writer, Path(part), part, known, skips)
            finally:
                writer.commit()
            removed = sum(
                _remove_vanished(catalogue, part, before[part], present[part], skips, prune) for part in parts
            )
            _record_skips(catalogue, present, skips)
            neighbours.refresh(store)
            skips.finish(sum(len(paths - skips.reasons.keys()) for paths in present.values()))
            return IndexReport(catalogue.picture_count(), writer.new_vectors, removed, skips.reasons)


def _model_of(vectors_folder: str) -> str:
    if record := embeddings.read_model(Path(vectors_folder)):
        return record["model"]
    raise UserError(f"{vectors_folder} does not say which model made its vectors; name that model with --model.")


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
