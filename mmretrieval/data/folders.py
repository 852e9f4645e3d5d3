"""Samples from a folder: plain, captioned, one subfolder a class, or full of shards."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmretrieval.data.formats import UNSUPPORTED_SUFFIXES, is_litter, is_picture, is_shard, is_table, without_raw_twins
from mmretrieval.data.listings import read_listing
from mmretrieval.data.sample import Location, Sample, Skips, pool
from mmretrieval.data.shard_lists import read_shards
from mmretrieval.data.shards import MAX_FIELD_BYTES
from mmretrieval.data.text import decode, lines, tidy
from mmretrieval.errors import UserError, reason

log = logging.getLogger(__name__)

SIZES_FILE = "sizes.json"
_LISTINGS = ("captions", "metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")


def read_folder(folder: Path, skips: Skips) -> Iterator[Sample]:
    files = _walk(folder, skips)
    pictures, shards = without_raw_twins(list(filter(is_picture, files))), list(filter(is_shard, files))
    if not pictures or (folder / SIZES_FILE).exists():
        yield from _read_shards(folder, shards, skips)
    else:
        for shard in shards:
            skips.add(shard, "it is an archive among loose pictures; name it as a source to read it")
    stems = {picture.rpartition(".")[0] for picture in pictures}
    for file in files:
        if file.lower().endswith(UNSUPPORTED_SUFFIXES) and file.rpartition(".")[0] not in stems:
            skips.add(file, "JPEG XL files cannot be read")
    if pictures:
        yield from _read_pictures(folder, pictures, files, skips)


def _read_shards(folder: Path, shards: list[str], skips: Skips) -> Iterator[Sample]:
    """Only those at the top: a subfolder may hold the validation part, which must not get into training."""
    top = [shard for shard in shards if Path(shard).parent == folder]
    if deeper := next((Path(shard).parent for shard in shards if Path(shard).parent != folder), None):
        if not top:
            raise UserError(f"{folder} has shards only in its subfolders; name the one you mean, such as {deeper}.")
        log.info("Shards in subfolders, such as %s, are read only if they are named.", deeper)
    yield from read_shards(top, skips)


def _read_pictures(folder: Path, pictures: list[str], files: list[str], skips: Skips) -> Iterator[Sample]:
    listed = _listed(files, skips)
    caption_files = {file[:-4]: file for file in files if file.lower().endswith(".txt")}
    for picture, label in zip(pictures, _labels(folder, pictures), strict=True):
        captions = _captions(caption_files.get(picture.rpartition(".")[0]), skips) if caption_files else ()
        if listed and (row := listed.pop(_composed(picture), None)):
            yield Sample(picture, Location(picture), captions, row.label or label).merged(row)
        else:
            yield Sample(picture, Location(picture), captions, label)
    for path in listed:
        skips.add(path, "a table in the folder lists it, but the folder has no such picture")


def picture_sample(picture: str, caption_file: str | None, skips: Skips) -> Sample:
    """A loose picture, with the captions in its `.txt` file."""
    return Sample(picture, Location(picture), _captions(caption_file, skips))


def _captions(file: str | None, skips: Skips) -> tuple[str, ...]:
    if file:
        try:
            if Path(file).stat().st_size > MAX_FIELD_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_FIELD_BYTES >> 20} MiB for captions")
            return lines(decode(Path(file).read_bytes()))
        except (OSError, ValueError) as error:
            skips.add(file, reason(error))
    return ()


def _walk(folder: Path, skips: Skips) -> list[str]:
    """Every file below the folder, in a fixed order. Links come last, so that a folder goes by its own name."""
    files, seen, roots = [], set(), [str(folder)]
    for root in roots:
        for parent, subfolders, names in os.walk(root, onerror=lambda error: skips.add(error.filename, reason(error))):
            real, prefix = os.path.realpath(parent), os.path.join(parent, "")  # noqa: PTH118
            if real in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not is_litter(name))
            roots += filter(os.path.islink, (prefix + name for name in subfolders))
            files += [prefix + name for name in sorted(names) if not is_litter(name)]
    return files


def _listed(files: list[str], skips: Skips) -> dict[str, Sample]:
    """What tables such as `captions.json` and `metadata.csv` say about the folder's pictures."""
    listed: dict[str, Sample] = {}
    for table in filter(is_table, files):
        if table.rpartition(os.sep)[2].lower().startswith(_LISTINGS):
            try:
                for sample in read_listing(Path(table), skips):
                    pool(listed, replace(sample, path=_composed(sample.path)))
            except UserError as error:
                skips.add(table, reason(error))
    return listed


def _composed(path: str) -> str:
    """macOS spells the accents in file names apart from their letters."""
    return unicodedata.normalize("NFC", path)


def _labels(folder: Path, pictures: list[str]) -> list[str | None]:
    """Each picture's top subfolder, unless all share one, which then tells nothing apart."""
    start = len(os.path.join(folder, ""))  # noqa: PTH118
    tops = [picture[start : picture.find(os.sep, start) + 1] for picture in pictures]
    labels = {top: tidy(top.removesuffix(os.sep)) or None for top in set(tops)}
    return [labels[top] for top in tops] if len(set(labels.values())) > 1 else [None] * len(tops)
