"""From what a user calls a model to its folder. The network is used only the first time."""

import json
import logging
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from mmretrieval.cache import cached, read_json
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute
from mmretrieval.models.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint, library_of

log = logging.getLogger(__name__)

PRESETS = {
    "quality": "google/siglip2-base-patch16-224",
    # open_clip's ViT-B-32 with OpenAI's weights. This copy's config asks for the QuickGELU that they need.
    "fast": "hf-hub:timm/vit_base_patch32_clip_224.openai",
}
_HUB_PREFIX = "hf-hub:"
_HUB_NAME = re.compile(rf"(?:{_HUB_PREFIX})?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?")
_CHOICES = "use quality, fast, an open_clip ARCH/TAG or hf-hub: name, a transformers id, or a model folder"


def find_checkpoint(model: StrPath) -> Checkpoint:
    """A preset, then an existing folder, then an open_clip `ARCH/TAG`, then a Hugging Face repository."""
    name = os.fspath(model)
    preset = PRESETS.get(model) if isinstance(model, str) else None
    folder = absolute(name.removeprefix("local-dir:"))
    if not preset and name and folder.is_dir():
        return Checkpoint(str(folder), folder)
    if not preset and folder.is_file():
        raise UserError(f"{name} is a file; give the model's folder, which holds its configuration too.")
    match = _HUB_NAME.fullmatch(preset or name)
    if not match or not isinstance(model, str):
        raise UserError(f"There is no model or folder called {name!r}; {_CHOICES}.")
    repo, revision = match["repo"], match["revision"]

    def fetch(entry: Path) -> None:
        entry.mkdir()
        if not (preset or revision or name.startswith(_HUB_PREFIX)) and _save_open_clip_tag(repo, entry / "model"):
            record = {"folder": "model", "hub_name": repo}
        else:
            snapshot = _download(name, repo, revision)
            record = {"folder": str(snapshot), "hub_name": f"{repo}@{snapshot.name}"}
        (entry / "record.json").write_text(json.dumps(record))

    def read(entry: Path) -> Checkpoint:
        record = read_json(entry / "record.json")
        checkpoint = Checkpoint(name, entry / record["folder"], record["hub_name"])
        if not library_of(checkpoint.folder) or not all(file.exists() for file in checkpoint.files):
            raise FileNotFoundError(checkpoint.folder)
        return checkpoint

    return cached("names", (repo, revision), fetch, read)


def _save_open_clip_tag(name: str, folder: Path) -> bool:
    """Saves an open_clip `ARCH/TAG` as a model folder. False if open_clip has no such architecture."""
    from mmretrieval.models.open_clip_encoder import OpenClipEncoder

    encoder = OpenClipEncoder.from_tag(*name.split("/"))
    if encoder:
        encoder.save(folder)
    return encoder is not None


def _download(name: str, repo: str, revision: str | None) -> Path:
    """A copy that Hugging Face's cache already has is taken without asking the network."""
    with suppress(OSError):
        if folder := _snapshot(repo, revision, local_files_only=True):
            return folder
    log.info("Fetching the model %s. This happens once.", name)
    try:
        if folder := _snapshot(repo, revision, local_files_only=False):
            return folder
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's.
        raise UserError(
            f"There is no folder {name}, and no such model could be downloaded ({reason(error)}); {_CHOICES}."
        ) from error
    raise UserError(f"{repo} holds no open_clip or transformers model; {_CHOICES}.")


def _snapshot(repo: str, revision: str | None, *, local_files_only: bool) -> Path | None:
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, repo, local_files_only=local_files_only)
    folder = Path(fetch(revision=revision, allow_patterns=list(SETTINGS_FILES)))
    library = library_of(folder)
    for pattern in WEIGHT_FILES[library] if library else ():
        fetch(revision=folder.name, allow_patterns=[*SETTINGS_FILES, pattern])
        if any(folder.glob(pattern)):
            return folder
    return None
