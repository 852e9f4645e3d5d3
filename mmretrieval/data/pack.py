"""Writing any source as WebDataset shards."""

import io
import json
import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from PIL import Image

from mmretrieval.data.folders import SIZES_FILE
from mmretrieval.data.parallel import batched
from mmretrieval.data.pictures import plain_format, read_picture
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.shards import CLASS_NAME
from mmretrieval.data.sources import Source, read_samples
from mmretrieval.data.split import hold_out
from mmretrieval.data.storage import read_bytes
from mmretrieval.data.workers import map_readable_in_workers
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, output_folder
from mmretrieval.progress import progress

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
JPEG_QUALITY = 95
_JPEG_MAX_SIDE = 65_500
_GZIPPED_AT_ONCE = 4
_SUFFIXES = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}

Record = dict[str, Any]


@dataclass(frozen=True)
class PackReport:
    train: int
    val: int
    skipped: dict[str, str]


def pack(
    source: Source,
    out: StrPath,
    *,
    shard_size: int = 1000,
    resize: int | None = None,
    val_fraction: float = 0.0,
    seed: int = 0,
) -> PackReport:
    """Writes shuffled shards to `out`, and those of a validation part to `out/val`.

    `resize` shrinks larger pictures until their shorter side has that many pixels.
    """
    if not 0 <= val_fraction < 1:
        raise UserError(f"The validation fraction is {val_fraction}; give a number from 0 to below 1, such as 0.1.")
    if shard_size < 1 or (resize is not None and resize < 1):
        raise UserError("The shard size and the picture size must be at least 1.")
    skips = Skips()
    samples = _shuffled(read_samples(source, skips), random.Random(seed))
    if 0 < (bare := sum(not sample.captions for sample in samples)) < len(samples):
        log.warning("%s of the %s pictures have no caption, so they get no txt.", f"{bare:,}", f"{len(samples):,}")
    classes = _class_numbers(samples)
    with output_folder(out) as folder, progress("Packing", total=len(samples), unit="pictures") as bar:
        train, val = hold_out(samples, val_fraction, seed, skips) if val_fraction else (samples, [])
        keys = dict(zip((sample.path for sample in samples), _unique_keys(samples), strict=True))

        def records(part: list[Sample]) -> Iterator[Record]:
            for sample, picture in map_readable_in_workers(partial(_picture_field, resize=resize), part, skips):
                yield {"__key__": keys[sample.path], **picture, **_text_fields(sample, classes)}
                bar.update()

        in_train = _write_shards(records(train), folder, "train", shard_size)
        in_val = _write_shards(records(val), folder / "val", "val", shard_size) if val else 0
        if classes:
            (folder / "classnames.txt").write_text("".join(f"{name}\n" for name in classes), "utf-8", "replace")
        (folder / "pack.json").write_text(json.dumps({"format_version": FORMAT_VERSION}))
        bar.close()
        skips.finish(in_train)
    return PackReport(in_train, in_val, skips.reasons)


def _shuffled(samples: list[Sample], chance: random.Random) -> list[Sample]:
    """Trainers that stream shuffle only within a small buffer, so the shards must not be sorted by class.

    Gzipped shards are mixed a few at a time, because all of them may not fit into the cache that unpacks them.
    """
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.location.file if sample.location.file.lower().endswith("gz") else ""].append(sample)
    windows = batched(chance.sample(list(groups.values()), len(groups)), _GZIPPED_AT_ONCE)
    pools = (list(chain.from_iterable(window)) for window in windows)
    return [sample for pool in pools for sample in chance.sample(pool, len(pool))]


def _write_shards(records: Iterable[Record], folder: Path, prefix: str, shard_size: int) -> int:
    from webdataset import TarWriter

    folder.mkdir(exist_ok=True)
    remaining, sizes = iter(records), {}
    for number, first in enumerate(remaining):
        name = f"{prefix}-{number:06d}.tar"
        with (folder / name).open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
            sizes[name] = len([writer.write(record) for record in chain([first], islice(remaining, shard_size - 1))])
    (folder / SIZES_FILE).write_text(json.dumps(sizes, indent=1))
    return sum(sizes.values())


def _picture_field(sample: Sample, resize: int | None) -> dict[str, bytes]:
    """The file itself where any reader would show it rightly, and otherwise a JPEG of what a person sees."""
    data = read_bytes(sample)
    kind, size = plain_format(data) or ("", (0, 0))
    if kind in _SUFFIXES and (not resize or min(size) <= resize):
        read_picture(sample, at_least=1)  # The quickest way to learn that it is whole.
        return {_SUFFIXES[kind]: data}
    picture = read_picture(sample, at_least=resize and 2 * resize)
    if resize and (scale := resize / min(picture.size)) < 1:
        size = (round(picture.width * scale), round(picture.height * scale))
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    encoded = io.BytesIO()
    kind = "JPEG" if max(picture.size) <= _JPEG_MAX_SIDE else "PNG"
    picture.save(encoded, kind, quality=JPEG_QUALITY)
    return {_SUFFIXES[kind]: encoded.getvalue()}


def _text_fields(sample: Sample, classes: dict[str, int]) -> dict[str, bytes]:
    fields, metadata = {}, sample.metadata
    if sample.captions:
        fields["txt"] = "\n".join(sample.captions)
    if sample.label:
        fields["cls"] = str(classes.get(sample.label, sample.label))
        metadata = {**metadata, CLASS_NAME: sample.label} if classes else metadata
    if metadata:
        fields["json"] = json.dumps(metadata, default=str)
    return {suffix: text.encode(errors="replace") for suffix, text in fields.items()}


def _class_numbers(samples: list[Sample]) -> dict[str, int]:
    """A number for each label, since webdataset reads `cls` as an integer. Empty if the labels are integers already."""
    labels = sorted({sample.label for sample in samples if sample.label})
    if all(re.fullmatch(r"0|[1-9][0-9]*", label) for label in labels):
        return {}
    return {label: number for number, label in enumerate(labels)}


def _unique_keys(samples: list[Sample]) -> Iterator[str]:
    """Keys that recall the files' names, without the dots at which webdataset would split them."""
    taken: set[str] = set()
    serial = count(1)
    for sample in samples:
        key = stem = re.sub(r"[^\w-]", "_", sample.key)[:80]
        while key in taken:
            key = f"{stem}-{next(serial)}"
        taken.add(key)
        yield key
