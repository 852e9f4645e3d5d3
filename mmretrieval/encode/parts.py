"""The unfinished work of an `embed` that goes shard by shard, kept in a hidden folder inside its output folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mmretrieval.cache import key_name, read_json
from mmretrieval.data import embeddings
from mmretrieval.data.shard_lists import QuietSkips, read_shards
from mmretrieval.data.storage import shard_state
from mmretrieval.encode.export import caption_vectors
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.files import remove, staged

FORMAT_VERSION = 1
MAX_TRIES = 10


@dataclass(frozen=True)
class Job:
    """What all parts must have in common."""

    fingerprint: str
    exact: bool
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Part:
    """What came of one shard."""

    count: int
    captioned: bool
    skipped: dict[str, str]


def part_key(shard: str) -> str:
    """Parts get their numbers only at the end, so shards can be added, replaced or left out between runs."""
    return key_name(shard_state(shard))


@dataclass(frozen=True)
class Parts:
    out: Path
    job: Job

    @property
    def folder(self) -> Path:
        return self.out / ".parts"

    @classmethod
    def open(cls, out: Path, job: Job) -> Self:
        """Begins the job, or takes it up again."""
        parts = cls(out, job)
        record = parts.folder / "job.json"
        if embeddings.is_embeddings(out) or (not record.exists() and (out.is_file() or any(out.glob("[!.]*")))):
            raise UserError(f"{out} is not empty; choose a new folder, so that nothing is overwritten.")
        if not record.exists():
            _write_json(record, asdict(job))
        if read_json(record) != asdict(job):
            raise UserError(
                f"{out} holds unfinished work with another model or --exact; use the same again, or a new folder."
            )
        remove(parts.folder / "tries")
        (parts.folder / "tries").mkdir()
        return parts

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()

    def read(self, key: str) -> Part:
        return Part(**read_json(self.folder / key / "part.json"))

    def write(self, key: str, shard: str, model: Model) -> None:
        """Embeds a shard. Its part appears whole or not at all, and stays if another worker has been quicker."""
        if self.has(key):
            return
        self._count_try(key, shard)
        skips = QuietSkips()
        samples = list(read_shards([shard], skips, in_workers=True))
        encoded = list(model.stream_samples(iter(samples), skips))
        kept, images = [sample for sample, _ in encoded], [vector for _, vector in encoded]
        part = Part(len(kept), any(sample.captions for sample in samples), skips.reasons)
        try:
            with staged(self.folder / key) as draft:
                _write_json(draft / "part.json", asdict(part))
                if kept:  # Always with captions' vectors, since another shard may have captions.
                    embeddings.write_part(draft, "0", kept, np.array(images), caption_vectors(model, kept))
        except OSError:
            if not self.has(key):
                raise

    def _count_try(self, key: str, shard: str) -> None:
        """Ray would try for ever a shard that ends each worker that takes it."""
        with (self.folder / "tries" / key).open("ab") as tries:
            tries.write(b".")
            if tries.tell() > MAX_TRIES:
                raise UserError(f"{MAX_TRIES} workers died on {shard}; for more memory each, ask for fewer --workers.")

    def settled(self) -> list[str] | None:
        """The keys that `gather` was called with, if a run was stopped in it."""
        order = self.folder / "order.json"
        return read_json(order) if order.exists() else None

    def gather(self, keys: list[str], model_name: str, *, captioned: bool) -> None:
        """Numbers the parts in this order, and moves them into the output folder."""
        _write_json(self.folder / "order.json", keys)
        whole, kinds = self.folder / "whole", ["metadata", *["text_emb"] * captioned, "img_emb"]
        for number, key in enumerate(keys):
            for file in (file for kind in kinds for file in (self.folder / key / kind).glob("*")):
                kind = file.parent.name
                (whole / kind).mkdir(parents=True, exist_ok=True)
                file.replace(whole / kind / f"{kind}_{number:0{len(str(len(keys) - 1))}d}{file.suffix}")
        embeddings.write_model(self.out, model_name, self.job.fingerprint)
        for kind in kinds:  # `index` goes by the last of them, so it never takes a part of the vectors for all.
            if (whole / kind).exists():
                (whole / kind).rename(self.out / kind)
        remove(self.folder)


def _write_json(file: Path, value: object) -> None:
    with staged(file) as draft:
        draft.write_text(json.dumps(value))
