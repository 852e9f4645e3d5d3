"""Writing files and folders so that a kill never leaves half of one."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmretrieval.errors import UserError

StrPath = str | os.PathLike[str]


def absolute(path: StrPath) -> Path:
    """The path that a user means, with `~` and `..` spelled out. Links keep their names."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 - pathlib raises on ~nobody, and keeps ..


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an unused path to write a file or folder at, and moves that to `target` if the block succeeds.

    A file replaces an older one. For a folder, there must be nothing at `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        draft.replace(target)
    finally:
        remove(draft)


@contextmanager
def output_folder(folder: StrPath) -> Iterator[Path]:
    """Yields a folder whose contents appear in `folder`, which must be new or empty, if the block succeeds."""
    folder = absolute(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} is not empty; choose a new folder, so that nothing is overwritten.")
    # Staged inside and not beside, because the folder may be a mount point or the working directory.
    draft = folder / ".partial"
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        for entry in list(draft.iterdir()):
            entry.rename(folder / entry.name)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    """Deletes a file or folder, if there is one."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def size_on_disk(path: Path) -> int:
    """Bytes in a file, or in all the files below a folder."""
    size = 0
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with suppress(FileNotFoundError):  # A writer's journal comes and goes.
            size += file.stat().st_size
    return size


def sqlite_uri(file: Path, query: str) -> str:
    """SQLite takes no host in a URI, so the name of a Windows share goes into the path."""
    uri = file.as_uri()
    return f"{uri if uri.startswith('file:///') else uri.replace('//', '////', 1)}?{query}"


def module_path() -> list[str]:
    """For a child process: this one's, and this package's place in case the working folder has changed."""
    return [*map(os.path.abspath, sys.path), str(Path(__file__).parents[1])]


def stamp(path: StrPath) -> str:
    """A string that changes when the file does, made without reading it."""
    status = os.stat(path)  # noqa: PTH116 - called once a picture, where building a Path doubles the cost
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
