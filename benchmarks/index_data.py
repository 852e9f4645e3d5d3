"""Large libraries drawn around real vectors, in clip-retrieval's layout, with fields to filter by."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet

from mmretrieval import Skips, load_model
from mmretrieval.data import embeddings
from mmretrieval.data.parallel import map_ahead
from mmretrieval.data.sources import Source, read_samples

PART = 100_000
_CAPTIONS = 1000
_FIRST_DAY, _DAYS = np.datetime64("2000-01-01"), 10_000


def real_vectors(source: Source, file: Path) -> tuple[np.ndarray, np.ndarray]:
    """What `fast` makes of a source's pictures and of some of its captions. The file keeps them for later runs."""
    if not file.exists():
        model, skips = load_model("fast"), Skips()
        samples, pictures = model.encode_samples(read_samples(source, skips), skips)
        captions = [text for sample in samples for text in sample.captions]
        np.savez(file, pictures=pictures, captions=model.encode_texts(captions[:: len(captions) // _CAPTIONS or 1]))
    with np.load(file) as kept:
        return kept["pictures"], kept["captions"]


def draw(real: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The real vectors' mean, plus 0.8 of one's offset from it, plus 0.6 of Gaussian noise with their covariance."""
    random, mean = np.random.default_rng(seed), real.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(real.T))
    shape = (axes * np.sqrt(variances.clip(0))).T.astype(np.float32)
    noise = random.standard_normal((count, real.shape[1]), np.float32) @ shape
    vectors = mean + 0.8 * (real[random.integers(len(real), size=count)] - mean) + 0.6 * noise
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def drawn_library(folder: Path, real: np.ndarray, count: int) -> Path:
    """A tenth lies in the folder `apart`: the far end of the real vectors' main axis. Dates are random."""
    if not (folder / "mmretrieval.json").exists():
        axis = np.linalg.eigh(np.cov(real.T))[1][:, -1].astype(np.float32)

        def write(part: int) -> None:
            vectors = draw(real, PART, seed=part)
            along, days = vectors @ axis, np.random.default_rng([1, part]).integers(_DAYS, size=PART)
            folders = np.where(along > np.quantile(along, 0.9), "apart", "rest")
            paths = [f"/photos/{name}/{row:08d}.jpg" for row, name in enumerate(folders, part * PART)]
            write_part(folder, part, vectors, image_path=paths, taken=(_FIRST_DAY + days).astype(str))

        missing = (
            part for part in range(count // PART) if not (folder / f"metadata/metadata_{part:03d}.parquet").exists()
        )
        list(map_ahead(write, missing))
        embeddings.write_model(folder, "fast", load_model("fast").checkpoint.fingerprint)
    return folder


def write_part(folder: Path, part: int, vectors: np.ndarray, **columns: object) -> None:
    for name in ("img_emb", "metadata"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    np.save(folder / f"img_emb/img_emb_{part:03d}.npy", vectors.astype(np.float16))
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"metadata/metadata_{part:03d}.parquet")


def read_library(folder: Path) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Each part's float32 vectors and its columns, read without the product's help."""
    for file, table in zip(sorted(folder.glob("img_emb/*")), sorted(folder.glob("metadata/*")), strict=True):
        columns = pyarrow.parquet.read_table(table).to_pydict()
        yield np.load(file).astype(np.float32), {name: np.array(values) for name, values in columns.items()}


def last_day(share: float) -> str:
    """This share of a drawn library was taken up to that day."""
    return str(_FIRST_DAY + round(share * _DAYS) - 1)
