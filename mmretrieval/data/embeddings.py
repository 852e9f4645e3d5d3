"""Vectors in clip-retrieval's layout: `img_emb/*.npy`, `text_emb/*.npy` and `metadata/*.parquet`, row for row."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmretrieval.data.sample import Location, Sample, as_captions, as_text
from mmretrieval.errors import UserError, reason

FORMAT_VERSION = 1
_MODEL_FILE = "mmretrieval.json"
_ROWS_AT_ONCE = 8192
_OWN_COLUMNS = ("image_path", "caption", "label")


def is_embeddings(folder: Path) -> bool:
    return (folder / "img_emb").is_dir()


def write_part(folder: Path, number: str, samples: list[Sample], images: np.ndarray, texts: np.ndarray | None) -> None:
    import pyarrow.parquet

    for kind, vectors in (("img_emb", images), ("text_emb", texts)):
        if vectors is not None:
            (folder / kind).mkdir(exist_ok=True)
            np.save(folder / kind / f"{kind}_{number}.npy", vectors.astype(np.float16))
    columns: dict[str, Any] = {"image_path": [_valid(sample.path) for sample in samples]}
    if texts is not None:
        columns["caption"] = [sample.captions[0] if sample.captions else "" for sample in samples]
    if any(sample.label for sample in samples):
        columns["label"] = [sample.label and _valid(sample.label) for sample in samples]
    # As text, because one field may hold a number in one sample and a word in the next.
    for name in dict.fromkeys(name for sample in samples for name in sample.metadata if name not in _OWN_COLUMNS):
        columns[name] = [_valid(as_text(sample.metadata.get(name))) or None for sample in samples]
    (folder / "metadata").mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "metadata" / f"metadata_{number}.parquet")


def write_model(folder: Path, name: str, fingerprint: str) -> None:
    record = {"format_version": FORMAT_VERSION, "model": name, "fingerprint": fingerprint}
    (folder / _MODEL_FILE).write_text(json.dumps(record, indent=1))


def model_name(folder: Path) -> str:
    """The model that made the vectors. Other tools do not record it."""
    if name := _record(folder).get("model"):
        return name
    raise UserError(f"{folder} does not say which model made its vectors; name that model with --model.")


def require_model(folder: Path, name: str, fingerprint: str, dimension: int) -> None:
    """Refuses vectors that cannot be from this model."""
    record, widths = _record(folder), {vectors.shape[1] for _, vectors in _picture_vectors(folder)}
    if record.get("fingerprint", fingerprint) != fingerprint or widths - {dimension}:
        maker = f"the model {record['model']} as it was then" if "model" in record else "another model"
        raise UserError(f"The vectors in {folder} were made with {maker}, not with {name}; index them with that one.")


def count(folder: Path) -> int:
    return sum(len(vectors) for _, vectors in _picture_vectors(folder))


def read_blocks(folder: Path) -> Iterator[tuple[list[Sample], np.ndarray]]:
    """Some thousand samples at a time, with their picture vectors [n, dimension]."""
    for file, vectors in _picture_vectors(folder):
        start = 0
        for rows in _read_metadata(folder, file, len(vectors)):
            yield [_sample(row) for row in rows], vectors[start : start + len(rows)]
            start += len(rows)


def some_text_vectors(folder: Path, count: int, dimension: int) -> np.ndarray:
    """Up to `count` different captions' vectors from the first part, as float32 unit rows."""
    for file in sorted((folder / "text_emb").glob("[!.]*.npy"))[:1]:
        with suppress(UserError):  # Nothing depends on them.
            vectors = _load(file)
            if vectors.shape[1] == dimension:
                some = np.unique(vectors[:: max(1, len(vectors) // count)][:count].astype(np.float32), axis=0)
                lengths = np.linalg.norm(some, axis=1, keepdims=True)
                usable = (np.isfinite(lengths) & (lengths > 0)).ravel()
                return some[usable] / lengths[usable]
    return np.empty((0, dimension), np.float32)


def _read_metadata(folder: Path, vectors_file: Path, count: int) -> Iterator[list[dict[str, Any]]]:
    import pyarrow.parquet

    table = folder / "metadata" / f"metadata_{vectors_file.stem.rpartition('_')[2]}.parquet"
    mismatch = UserError(f"{table} needs an image_path for each of the vectors in {vectors_file}; write both again.")
    try:
        with pyarrow.parquet.ParquetFile(table) as reader:
            if reader.metadata.num_rows != count:
                raise mismatch
            for batch in reader.iter_batches(_ROWS_AT_ONCE):
                rows = batch.to_pylist()
                if any(row.get("image_path") in (None, "") for row in rows):
                    raise mismatch
                yield rows
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read the table {table} ({reason(error)}); write it again.") from error


def _picture_vectors(folder: Path) -> Iterator[tuple[Path, np.ndarray]]:
    files = sorted((folder / "img_emb").glob("[!.]*.npy"))
    if not files:
        raise UserError(f"There are no vectors in {folder / 'img_emb'}; write them with mmretrieval embed.")
    return ((file, _load(file)) for file in files)


def _load(file: Path) -> np.ndarray:
    try:
        vectors = np.load(file, mmap_mode="r", allow_pickle=False)
        if vectors.ndim != 2 or vectors.dtype.kind not in "fi":
            raise ValueError("they are not one row of numbers a picture")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read the vectors in {file} ({reason(error)}); write them again.") from error
    return np.asarray(vectors)


def _record(folder: Path) -> dict[str, str]:
    file = folder / _MODEL_FILE
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({reason(error)}); delete it, and name the model with --model.") from error


def _sample(row: dict[str, Any]) -> Sample:
    path, caption, label = str(row.pop("image_path")), row.pop("caption", None), as_text(row.pop("label", None))
    return Sample(path, Location(path), as_captions(caption) if caption else (), label or None, row)


def _valid(text: str) -> str:
    """Parquet cannot hold the lone surrogates that stand for odd bytes."""
    return text.encode(errors="replace").decode()
