"""The one reader of a SOURCE, for every command."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

from braceexpand import braceexpand

from mmretrieval.data.folders import picture_sample, read_folder
from mmretrieval.data.formats import (
    ARCHIVE_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    is_litter,
    is_picture,
    is_shard,
    is_system_litter,
    is_table,
    without_raw_twins,
)
from mmretrieval.data.listings import read_listing
from mmretrieval.data.remote import glob_remote, is_remote
from mmretrieval.data.sample import Sample, Skips, pool
from mmretrieval.data.shard_lists import read_shards
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute
from mmretrieval.progress import progress

Source = StrPath | Sequence[StrPath]

MAX_BRACE_NAMES = 1_000_000
_SIDECARS = ("txt", "json", "cls", "xmp", "aae")


class EmptySourceError(UserError):
    """A source that is not there, or that holds no picture."""


def read_samples(source: Source, skips: Skips) -> list[Sample]:
    """Lists the samples of one source or several, each picture once. No picture is decoded yet."""
    samples: dict[str, Sample] = {}
    with progress("Listing", unit="samples") as bar:
        for part in source_parts(source):
            found = False
            for sample in _read_paths(expand(part), skips):
                pool(samples, sample)
                found = True
                bar.update()
            if not found:
                raise EmptySourceError(
                    f"There are no pictures in {part}; give a folder of pictures, a table or shards."
                )
    return list(samples.values())


def source_parts(source: Source, *, urls: bool = False) -> list[str]:
    """The paths and patterns in a source, made absolute. URLs are refused unless `urls` is set."""
    names = [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]
    parts = [part for name in names for part in ([name] if os.path.lexists(name) else name.split("::"))]
    if not parts or not all(parts):
        raise UserError("A source is blank; give a picture, a folder, a table or shards.")
    if remote := next((part for part in parts if (is_remote(part) and not urls) or part.startswith("pipe:")), None):
        raise UserError(f"{remote} is not a local path; download it first.")
    parts = [part if is_remote(part) else str(absolute(part)) for part in parts]
    # A shell expands `photos/*` to the caption files and the litter there too.
    stems = {part.rpartition(".")[0] for part in parts if is_picture(part)}
    return [part for part in parts if not (stems and _is_beside_pictures(part, stems))]


def _is_beside_pictures(part: str, stems: set[str]) -> bool:
    stem, _, suffix = part.rpartition(".")
    return (suffix.lower() in _SIDECARS and stem in stems) or is_system_litter(part.rpartition(os.sep)[2])


def expand(part: str) -> list[Path]:
    """The paths that one part stands for. A path that exists is taken literally, whatever characters it holds."""
    if os.path.lexists(part):
        return [Path(part)]
    # Only the rest is a pattern: the folders that lead to it may have brackets or braces in their names.
    base = next((parent for parent in Path(part).parents if os.path.lexists(parent)), None)
    if base is None:  # On Windows, even the root goes with an unplugged drive.
        raise EmptySourceError(f"{part} does not exist; check that its drive is connected.")
    paths = []
    for pattern in _expand_braces(os.path.relpath(part, base)):
        matches = _glob(base, pattern)
        if not matches:
            kind = EmptySourceError if str(base / pattern) == part else UserError
            raise kind(f"{base / pattern} does not exist; check the path.")
        paths += matches
    # `photos/*` means the pictures and folders there, and not their caption files too.
    media = [str(path) for path in paths if is_picture(path.name) or is_shard(path.name) or path.is_dir()]
    return list(map(Path, without_raw_twins(media))) or paths


def _glob(base: Path, pattern: str) -> list[Path]:
    """Litter is left out unless it is spelled out. Unlike the module glob, pathlib follows no link loop with `**`."""
    spelled = Path(pattern).parts
    found = base.glob(re.sub(r"\*{2,}(?=[^*/\\])|(?<=[^*/\\])\*{2,}", "*", pattern))  # It refuses `**` within a name.
    depth = len(base.parts)
    return sorted(path for path in found if all(name in spelled or not is_litter(name) for name in path.parts[depth:]))


def shard_names(part: str) -> list[str] | None:
    """The shards that one part stands for, with none of them opened. None if it holds anything else."""
    if is_remote(part):
        return [url for pattern in _expand_braces(part) for url in glob_remote(pattern)]
    names = []
    for path in expand(part):
        inside = [file for file in sorted(path.iterdir()) if not is_litter(file.name)] if path.is_dir() else [path]
        shards = [str(file) for file in inside if is_shard(file.name)]
        if not shards or (path.is_dir() and any(is_picture(file.name) for file in path.rglob("*"))):
            return None
        names += shards
    return names


def _expand_braces(pattern: str) -> list[str]:
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_BRACE_NAMES + 1))
    except ValueError:  # The braces do not pair up, so they are just characters.
        return [pattern]
    if len(names) > MAX_BRACE_NAMES:
        raise UserError(f"{pattern} stands for more than {MAX_BRACE_NAMES:,} names; narrow the range in its braces.")
    return names


def _read_paths(paths: list[Path], skips: Skips) -> Iterator[Sample]:
    for are_shards, run in groupby(paths, lambda path: is_shard(path.name) and not path.is_dir()):
        if are_shards:
            yield from read_shards(list(map(str, run)), skips)
        else:
            yield from chain.from_iterable(_read_path(path, skips) for path in run)


def _read_path(path: Path, skips: Skips) -> Iterator[Sample]:
    if path.is_dir():
        yield from read_folder(path, skips)
    elif is_table(path.name) or path.suffix.lower() in SPREADSHEET_SUFFIXES:
        yield from read_listing(path, skips)
    elif path.suffix.lower() in ARCHIVE_SUFFIXES:
        raise UserError(f"{path} is compressed, and of such files only .tar.gz shards are read; unpack it first.")
    else:
        captions = filter(os.path.isfile, (str(path.with_suffix(suffix)) for suffix in (".txt", ".TXT")))
        yield picture_sample(str(path), next(captions, None), skips)


def with_captions(samples: list[Sample], skips: Skips) -> list[Sample]:
    """The samples that have a caption. The others are skipped."""
    hint = "put them in same-name .txt files, a caption column, or the txt field of shards"
    return _having("captions", "caption", hint, samples, skips)


def with_labels(samples: Sequence[Sample], skips: Skips, field: str | None = None) -> list[Sample]:
    """The samples that have a label, which is taken from `field` if one is named. The others are skipped."""
    samples = [sample.labelled_by(field) for sample in samples]
    if field and not any(sample.label for sample in samples):
        fields = ", ".join(samples[0].metadata) or "none"
        raise UserError(f"{samples[0].path} and the rest have no field or column {field!r}; its fields are: {fields}.")
    hint = "use one folder a class, a label column, or the cls field of shards"
    return _having("label", "label", hint, samples, skips)


def _having(field: str, noun: str, hint: str, samples: list[Sample], skips: Skips) -> list[Sample]:
    kept = [sample for sample in samples if getattr(sample, field)]
    if not kept:
        raise UserError(f"This needs {noun}s, and pictures such as {samples[0].path} have none; {hint}.")
    for sample in samples:
        if not getattr(sample, field):
            skips.add(sample.path, f"it has no {noun}")
    return kept
