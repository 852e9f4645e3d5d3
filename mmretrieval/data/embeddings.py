"""Vectors in clip-retrieval's layout: `img_emb/*.npy`, `text_emb/*.npy` and `metadata/*.parquet`, row for row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmretrieval.data.sample import Location, Sample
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


def read_model(folder: Path) -> dict[str, str] | None:
    """The `model` and `fingerprint` that made the vectors. Other tools do not record them."""
    file = folder / _MODEL_FILE
    return json.loads(file.read_bytes()) if file.exists() else None


def read_parts(folder: Path) -> Iterator[tuple[list[Sample], np.ndarray]]:
    """Each part's samples, with its picture vectors [n, dimension] mapped from the file."""
    for file in sorted((folder / "img_emb").glob("*.npy")):
        table = folder / "metadata" / f"metadata_{re.split('[_.]', file.name)[-2]}.parquet"
        try:
            vectors = np.load(file, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read the vectors in {file} ({reason(error)}); write them again.") from error
        rows = read_rows(table)
        if vectors.ndim != 2 or len(rows) != len(vectors) or not all(row.get("image_path") for row in rows):
            raise UserError(f"{table} needs an image_path for each of the vectors in {file}; write both again.")
        yield [_sample(row) for row in rows], vectors


def _sample(row: dict[str, Any]) -> Sample:
    path, caption = str(row.pop("image_path")), row.pop("caption", None)
    return Sample(path, Location(path), (str(caption),) if caption else (), metadata=row)
