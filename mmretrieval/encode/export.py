"""Embedding a source into files that other tools read."""

from dataclasses import dataclass

import numpy as np

from mmretrieval.data import embeddings
from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import Source, read_samples
from mmretrieval.encode.model import Model, ModelLike, load_model
from mmretrieval.files import StrPath, output_folder
from mmretrieval.models import DEFAULT_MODEL

PART_SIZE = 100_000


@dataclass(frozen=True)
class EmbedReport:
    count: int
    skipped: dict[str, str]


def embed(
    source: Source, out: StrPath, *, model: ModelLike = DEFAULT_MODEL, device: str | None = None, exact: bool = False
) -> EmbedReport:
    """Writes each picture's vector, and that of its first caption, in clip-retrieval's layout."""
    skips, count = Skips(), 0
    samples = read_samples(source, skips)
    captioned = any(sample.captions for sample in samples)
    digits = len(str(len(samples) // PART_SIZE))  # Readers sort the parts by name.
    with output_folder(out) as folder:
        model = load_model(model, device=device, exact=exact)
        for number, part in enumerate(batched(model.stream_samples(samples, skips), PART_SIZE)):
            kept = [sample for sample, _ in part]
            texts = caption_vectors(model, kept) if captioned else None
            embeddings.write_part(folder, f"{number:0{digits}d}", kept, np.array([vector for _, vector in part]), texts)
            count += len(kept)
        embeddings.write_model(folder, model.name, model.checkpoint.fingerprint)
        skips.finish(count)
    return EmbedReport(count, skips.reasons)


def caption_vectors(model: Model, samples: list[Sample]) -> np.ndarray:
    """[n, dimension] for each sample's first caption, or the empty text. A repeated one is encoded once."""
    rows: dict[str, int] = {}
    order = [rows.setdefault(next(iter(sample.captions), ""), len(rows)) for sample in samples]
    return model.encode_texts(rows)[order]
