"""Vectors in clip-retrieval's layout: `img_emb/*.npy`, `text_emb/*.npy` and `metadata/*.parquet`, row for row."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmretrieval.data.sample import Location, Sample, as_captions
from mmretrieval.data.tables import read_rows
from mmretrieval.errors import UserError, reason

FORMAT_VERSION = 1
_MODEL_FILE = "mmretrieval.json"


def is_embeddings(folder: Path) -> bool:
    return (folder / "img_emb").is_dir()


def write_part(folder: Path, number: str, samples: list[Sample], images: np.ndarray, texts: np.ndarray | None) -> None:
    import pyarrow.parquet

    for kind, vectors in (("img_emb", images), ("text_emb", texts)):
        if vectors is not None:
            (folder / kind).mkdir(exist_ok=True)
            np.save(folder / kind / f"{kind}_{number}.npy", vectors.astype(np.float16))
    columns: dict[str, Any] = {"image_path": [sample.path.encode(errors="replace").decode() for sample in samples]}
    if texts is not None:
        columns["caption"] = [sample.captions[0] if sample.captions else "" for sample in samples]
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


def read_parts(folder: Path) -> Iterator[tuple[list[Sample], np.ndarray]]:
    """Each part's samples, with its picture vectors [n, dimension]."""
    for file, vectors in _picture_vectors(folder):
        table = folder / "metadata" / f"metadata_{file.stem.rpartition('_')[2]}.parquet"
        rows = read_rows(table)
        if len(rows) != len(vectors) or not all(row.get("image_path") for row in rows):
            raise UserError(f"{table} needs an image_path for each of the vectors in {file}; write both again.")
        yield [_sample(row) for row in rows], vectors


def _picture_vectors(folder: Path) -> Iterator[tuple[Path, np.ndarray]]:
    files = sorted((folder / "img_emb").glob("[!.]*.npy"))
    if not files:
        raise UserError(f"There are no vectors in {folder / 'img_emb'}; write them with mmretrieval embed.")
    for file in files:
        try:
            vectors = np.load(file, mmap_mode="r", allow_pickle=False)
            if vectors.ndim != 2:
                raise ValueError("they are not one row a picture")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read the vectors in {file} ({reason(error)}); write them again.") from error
        yield file, vectors


def _record(folder: Path) -> dict[str, str]:
    file = folder / _MODEL_FILE
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({reason(error)}); delete it, and name the model with --model.") from error


def _sample(row: dict[str, Any]) -> Sample:
    path, captions = str(row.pop("image_path")), as_captions(row.pop("caption", None))
    return Sample(path, Location(path), captions, metadata=row)
