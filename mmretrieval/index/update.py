"""Building an index, and bringing it up to date with its sources."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from mmretrieval.data import embeddings
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import EmptySourceError, Source, read_samples, source_parts
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.encode.subjects import load_subjects
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute
from mmretrieval.index import layout
from mmretrieval.index.building import refresh
from mmretrieval.index.catalogue import Catalogue
from mmretrieval.index.filters import folders_above
from mmretrieval.index.imports import Importer
from mmretrieval.index.ingest import add_pictures
from mmretrieval.index.report import IndexReport
from mmretrieval.index.rewrite import compact
from mmretrieval.index.store import Store
from mmretrieval.index.tuning_texts import text_queries
from mmretrieval.index.vanished import Remover
from mmretrieval.index.writer import locked, store_for, writing
from mmretrieval.models import DEFAULT_MODEL

_OFFLINE = "it is missing or empty, as if it were offline, so its pictures stay in the index"
_MAX_UNUSED = 1_000
_MAX_UNUSED_SHARE = 0.25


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
    `on_progress` hears how many of the new and changed pictures are done, first when the index can be opened.
    """
    folder, skips = absolute(index), Skips()
    parts = source_parts(source)
    ready_made = [part for part in parts if embeddings.is_embeddings(Path(part))]
    known: list[str] = []
    if layout.is_index(folder):
        with closing(Store(folder)) as store:
            store.vectors()  # A damaged index is refused even if nothing has changed.
            known = store.catalogue.sources()
            model = model or Model.from_checkpoint(store.checkpoint(), device=device, exact=exact)
    listed = _list([part for part in parts if part not in ready_made], set(known), skips, prune)
    if not listed and not ready_made:
        raise UserError(
            "There are no pictures to index now; connect the drive, use relocate after a move, or add --prune."
        )
    if model is None:
        model = embeddings.model_name(Path(ready_made[0])) if ready_made else DEFAULT_MODEL
    loaded = load_model(model, device=device, exact=exact)
    for part in ready_made:
        embeddings.require_model(Path(part), loaded.name, loaded.checkpoint.fingerprint, loaded.dimension)

    layout.claim(folder)
    with locked(folder), closing(store_for(folder, loaded)) as store:
        report = _update(store, parts, listed, ready_made, loaded, skips, prune, on_progress or (lambda *_: None))
        if store.catalogue.unused_count() > max(_MAX_UNUSED, _MAX_UNUSED_SHARE * store.catalogue.vector_count()):
            compact(store, loaded)
        else:
            refresh(store, lambda: text_queries(loaded, store.catalogue.sources()))
        if report.embedded and listed and loaded.spec.answers_text:
            load_subjects(loaded)  # While the model is loaded, so that the first search need not wait for them.
        return report


def _update(
    store: Store,
    parts: list[str],
    listed: dict[str, list[Sample]],
    ready_made: list[str],
    model: Model,
    skips: Skips,
    prune: bool,
    on_progress: Callable[[int, int], None],
) -> IndexReport:
    catalogue = store.catalogue
    before, old_rows = {part: catalogue.states(part) for part in listed}, catalogue.vector_count()
    with writing(store) as writer:
        known = {path: state for states in before.values() for path, state in states.items()}
        unreadable = add_pictures(writer, listed, known, model, skips, on_progress)
        writer.commit()
        importer = Importer(writer, skips)
        for part in ready_made:
            importer.add(Path(part))

    found = {sample.path for samples in listed.values() for sample in samples}
    usable = found - unreadable
    missing = {part: [path for path in paths if path not in usable] for part, paths in before.items()}
    missing |= {part: [path for path in importer.missing(part) if path not in found] for part in ready_made}
    remover = Remover(catalogue, skips, parts, found, old_rows, prune=prune)
    removed = remover.remove(missing)
    _record_skips(catalogue, parts, listed, skips, remover.held)
    if found or ready_made:
        skips.finish(importer.count + len(usable))
    return IndexReport(catalogue.picture_count(), writer.new_vectors, removed, skips.reasons)


def _list(parts: list[str], known: set[str], skips: Skips, prune: bool) -> dict[str, list[Sample]]:
    """The samples of each source, leaving out those that the index knows and that are now missing or empty."""
    listed: dict[str, list[Sample]] = {}
    for part in parts:
        try:
            listed[part] = read_samples(part, skips)
        except EmptySourceError:
            if part not in known:
                raise
            if prune:
                listed[part] = []
            else:
                skips.add(part, _OFFLINE)
    return listed


def _record_skips(
    catalogue: Catalogue, parts: list[str], listed: dict[str, list[Sample]], skips: Skips, held: set[str]
) -> None:
    owners = {part: part for part in parts}
    if skips.reasons:
        owners |= {sample.path: part for part, samples in listed.items() for sample in samples}

    def source_of(path: str) -> str:
        return next((owners[name] for name in (path, *folders_above(path)) if name in owners), parts[0])

    catalogue.set_skipped(parts, [(path, source_of(path), why, path in held) for path, why in skips.reasons.items()])
