"""What lies where in an index's folder.

The catalogue and the vectors form a generation, in a subfolder. A compaction or a model change writes a new one beside
it, and one small file says which counts, so that the switch is a single rename.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from mmretrieval.errors import UserError, reason
from mmretrieval.files import remove, staged

FORMAT_VERSION = 1
POINTER_FILE = "mmretrieval-index.json"
LOCK_FILE = "writer.lock"
_GENERATION = re.compile(r"generation-(?P<model>[0-9a-f]{12})-[0-9a-f]{8}")
_PART = re.compile(rf"{_GENERATION.pattern}|model-[0-9a-f]{{12}}|\.(model-|{POINTER_FILE}).*\.partial")


class Pointer(NamedTuple):
    generation: str
    draft: str | None = None
    """The generation that an unfinished model change is filling."""


def is_index(folder: Path) -> bool:
    return (folder / POINTER_FILE).is_file()


def require_index(folder: Path) -> None:
    if not is_index(folder):
        raise UserError(f"There is no index in {folder}; build one with: mmretrieval index SOURCE --index {folder}")


def claim(folder: Path) -> None:
    """Makes the folder for an index, unless it holds a user's other files."""
    if not is_index(folder) and folder.exists():
        names = [] if folder.is_file() else [entry.name for entry in folder.glob("[!.]*") if entry.name != LOCK_FILE]
        if folder.is_file() or not all(map(_PART.fullmatch, names)):
            raise UserError(f"{folder} holds other files than an index; give the index a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)


def new_generation(fingerprint: str) -> str:
    return f"generation-{fingerprint[:12]}-{os.urandom(4).hex()}"


def model_folder(fingerprint: str) -> str:
    return f"model-{fingerprint[:12]}"


def read_pointer(folder: Path) -> Pointer:
    require_index(folder)
    file = folder / POINTER_FILE
    try:
        record = json.loads(file.read_bytes())
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"The index {folder} has format {version}, which is newer than this mmretrieval; upgrade it."
            )
        pointer = Pointer(record["generation"], record["draft"])
        if not all(map(_GENERATION.fullmatch, (pointer.generation, pointer.draft or pointer.generation))):
            raise ValueError("it names no generation")
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read {file} ({reason(error)}); restore the index, or build a new one.") from error
    return pointer


def write_pointer(folder: Path, pointer: Pointer) -> None:
    with staged(folder / POINTER_FILE) as draft, draft.open("w") as file:
        json.dump({"format_version": FORMAT_VERSION, **pointer._asdict()}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def sweep(folder: Path) -> None:
    """Deletes the generations and models that no longer count, and what killed runs left. Needs the writer's lock."""
    if not is_index(folder):
        return
    generations = list(filter(None, read_pointer(folder)))
    kept = {*generations, *(model_folder(name.split("-")[1]) for name in generations)}
    for entry in list(folder.iterdir()):
        if _PART.fullmatch(entry.name) and entry.name not in kept:
            remove(entry)
