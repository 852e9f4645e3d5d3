"""The one reader of a SOURCE, for every command."""

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from mmretrieval.data.folders import picture_sample, read_folder
from mmretrieval.data.formats import is_litter, is_picture, is_shard, is_table
from mmretrieval.data.listings import read_listing
from mmretrieval.data.remote import glob_remote, is_remote
from mmretrieval.data.sample import Sample, Skips, pool
from mmretrieval.data.shards import read_shard
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute
from mmretrieval.progress import progress

Source = StrPath | Sequence[StrPath]

MAX_BRACE_NAMES = 1_000_000


class EmptySourceError(UserError):
    """A source that is not there, or that holds no picture."""


def read_samples(source: Source, skips: Skips) -> list[Sample]:
    """Lists the samples of one source or several, each picture once. No picture is decoded yet."""
    samples: dict[str, Sample] = {}
    with progress("Listing", unit="samples") as bar:
        for part in source_parts(source):
            found = False
            for path in expand(part):
                for sample in _read_path(path, skips):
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
    return [part if is_remote(part) else str(absolute(part)) for part in parts]


def expand(part: str) -> list[Path]:
    """The paths that one part stands for. A path that exists is taken literally, whatever characters it holds."""
    if os.path.lexists(part):
        return [Path(part)]
    # Only the rest is a pattern: the folders that lead to it may have brackets or braces in their names.
    base = next(parent for parent in Path(part).parents if os.path.lexists(parent))
    paths = []
    for pattern in _expand_braces(os.path.relpath(part, base)):
        matches = sorted(glob.glob(pattern, root_dir=base, recursive=True))  # noqa: PTH207 - leaves out hidden files
        if not matches:
            kind = EmptySourceError if str(base / pattern) == part else UserError
            raise kind(f"{base / pattern} does not exist; check the path.")
        paths += [base / match for match in matches]
    # `photos/*` means the pictures and folders there, and not their caption files too.
    media = [path for path in paths if is_picture(path.name) or is_shard(path.name) or path.is_dir()]
    return media or paths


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


def _read_path(path: Path, skips: Skips) -> Iterator[Sample]:
    if path.is_dir():
        yield from read_folder(path, skips)
    elif is_shard(path.name):
        yield from read_shard(str(path), skips)
    elif is_table(path.name):
        yield from read_listing(path, skips)
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a spreadsheet; save it as CSV.")
    else:
        captions = filter(os.path.isfile, (str(path.with_suffix(suffix)) for suffix in (".txt", ".TXT")))
        yield picture_sample(str(path), next(captions, None), skips)


def with_captions(samples: list[Sample], skips: Skips) -> list[Sample]:
    """The samples that have a caption. The others are skipped."""
    hint = "put them in same-name .txt files, a caption column, or the txt field of shards"
    return _having("captions", "caption", hint, samples, skips)


def with_labels(samples: list[Sample], skips: Skips) -> list[Sample]:
    """The samples that have a label. The others are skipped."""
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
