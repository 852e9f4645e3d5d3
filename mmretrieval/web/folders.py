"""The folders to filter by, as a list to choose from."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath

from mmretrieval.web.messages import Folder

MAX_FOLDERS = 2_000


def list_folders(counts: Mapping[str, int]) -> list[Folder]:
    """In the order of a tree, each named from the folder that holds them all. Of too many, the deepest are left out."""
    shallowest = sorted(counts, key=lambda folder: folder.count(os.sep))[:MAX_FOLDERS]
    top = shallowest[0] + os.sep if shallowest else ""
    if all(folder.startswith(top) for folder in shallowest[1:]):
        names = {folder: folder.removeprefix(top) for folder in shallowest[1:]}
    else:
        names = {folder: folder for folder in shallowest}
    in_order = sorted(names, key=lambda folder: PurePath(folder.casefold()).parts)
    return [Folder(path=folder, name=names[folder], count=counts[folder]) for folder in in_order]


def as_stored(folder: str) -> str:
    """Undoes `legible`, for a folder whose name is not UTF-8."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), folder)
