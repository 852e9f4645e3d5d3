"""Samples from a folder: plain, captioned, one subfolder a class, or full of shards."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmretrieval.data.formats import is_litter, is_picture, is_shard, is_table
from mmretrieval.data.listings import read_listing
from mmretrieval.data.sample import Location, Sample, Skips
from mmretrieval.data.shards import MAX_FIELD_BYTES, read_shard
from mmretrieval.data.text import decode, lines
from mmretrieval.errors import UserError, reason

SIZES_FILE = "sizes.json"
_LISTINGS = ("captions", "metadata")


def read_folder(folder: Path, skips: Skips) -> Iterator[Sample]:
    files = _walk(folder, skips)
    beside = [file for file in files if os.path.dirname(file) == str(folder)]  # noqa: PTH120
    shards = list(filter(is_shard, beside))
    pictures = list(filter(is_picture, files))
    if shards and (not pictures or str(folder / SIZES_FILE) in beside):
        for shard in shards:
            yield from read_shard(shard, skips)
        return
    if not pictures and (deeper := next(filter(is_shard, files), None)):
        # Reading them all could mix a validation part into training.
        raise UserError(
            f"{folder} has shards only in its subfolders; name the one you mean, such as {Path(deeper).parent}."
        )
    for shard in shards:
        skips.add(shard, "it is an archive among loose pictures; name it as a source to read it")

    listed = _listed(beside, skips)
    caption_files = {file[:-4]: file for file in files if file.lower().endswith(".txt")}
    for picture, label in zip(pictures, _labels(folder, pictures), strict=True):
        sample = listed.get(picture) or picture_sample(picture, caption_files.get(picture.rpartition(".")[0]), skips)
        yield replace(sample, label=label) if label and not sample.label else sample


def picture_sample(picture: str, caption_file: str | None, skips: Skips) -> Sample:
    """A loose picture, with the captions in its `.txt` file."""
    captions: tuple[str, ...] = ()
    if caption_file:
        try:
            if Path(caption_file).stat().st_size > MAX_FIELD_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_FIELD_BYTES >> 20} MiB for captions")
            captions = lines(decode(Path(caption_file).read_bytes()))
        except (OSError, ValueError) as error:
            skips.add(caption_file, reason(error))
    return Sample(picture, Location(picture), captions)


def _walk(folder: Path, skips: Skips) -> list[str]:
    """Every file below the folder, in a fixed order. Linked folders are followed, each once."""
    files, seen = [], set()
    for parent, subfolders, names in os.walk(
        folder, followlinks=True, onerror=lambda error: skips.add(error.filename, reason(error))
    ):
        real = os.path.realpath(parent)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        # Links last, so that a folder goes by its own name and not by a link's.
        ordered = sorted((Path(parent, name).is_symlink(), name) for name in subfolders if not is_litter(name))
        subfolders[:] = [name for _, name in ordered]
        prefix = os.path.join(parent, "")  # noqa: PTH118
        files += [prefix + name for name in sorted(names) if not is_litter(name)]
    return files


def _listed(files: list[str], skips: Skips) -> dict[str, Sample]:
    """What tables such as `captions.json` and `metadata.csv` say about the folder's pictures."""
    listed: dict[str, Sample] = {}
    for table in map(Path, filter(is_table, files)):
        if table.name.lower().startswith(_LISTINGS):
            try:
                listed |= {sample.path: sample for sample in read_listing(table, skips)}
            except UserError as error:
                skips.add(str(table), reason(error))
    return listed


def _labels(folder: Path, pictures: list[str]) -> list[str | None]:
    """Each picture's top subfolder, unless all share one, which then tells nothing apart."""
    start = len(os.path.join(folder, ""))  # noqa: PTH118
    tops = [picture[start:].partition(os.sep) for picture in pictures]
    labels = [top if separator else None for top, separator, _ in tops]
    return labels if len(set(labels)) > 1 else [None] * len(labels)
