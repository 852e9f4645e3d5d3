"""Reading WebDataset shards. Members are only ever parsed as text, JSON or pictures: nothing is unpickled."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from mmretrieval.data.formats import is_litter, is_picture
from mmretrieval.data.sample import Location, Sample, Skips, as_captions, as_text
from mmretrieval.data.storage import DamagedShardError, open_shard
from mmretrieval.data.text import decode, lines, tidy
from mmretrieval.errors import reason

MAX_FIELD_BYTES = 16 << 20
CLASS_NAME = "cls_name"
"""The `json` field that names the number in `cls`."""

_FIELDS = ("txt", "cls", "json")
_MAX_PADDING = 1 << 20

Members = dict[str, tarfile.TarInfo]


def read_shard(shard: str, skips: Skips) -> Iterator[Sample]:
    """One sample for each picture in the shard, wherever in it the picture's other fields are."""
    with open_shard(shard) as file:
        pictures: Members = {}
        fields: dict[str, Members] = {}
        for name, member in _files(shard, _members(shard, file), skips):
            key, _, suffix = name.rpartition(".")
            if name in pictures:
                skips.add(f"{shard}/{name}", "an earlier member of the shard has the same name")
            if is_picture(name):
                pictures[name] = member
            elif suffix.lower() in _FIELDS:
                fields.setdefault(key, {})[suffix.lower()] = member

        owned = {name.rpartition(".")[0] for name in pictures}
        unused = set(fields)
        for name, member in pictures.items():
            key = _field_key(name, fields, owned)
            unused.discard(key)
            path = f"{shard}/{name}"
            try:
                texts = {suffix: _read_field(file, field) for suffix, field in fields.get(key, {}).items()}
                yield _sample(path, Location(shard, member.offset_data, member.size), texts)
            except (ValueError, RecursionError) as error:
                skips.add(path, f"a field cannot be read ({reason(error)})")
        for key in sorted(unused):
            if "." not in key.rpartition("/")[2]:  # `key.extra.json` is one more field of `key`, not a sample.
                skips.add(f"{shard}/{key}", "the sample has no picture")


def _members(shard: str, file: BinaryIO) -> list[tarfile.TarInfo]:
    """Lists the members. `tarfile` takes a cut or a damaged header for the end, so the end is checked here."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            members = tar.getmembers()
            file.seek(tar.offset)
    except tarfile.TarError as error:
        raise DamagedShardError(shard, reason(error)) from error
    ending = file.read(_MAX_PADDING + 1)
    if ending.strip(b"\0") or not tarfile.BLOCKSIZE <= len(ending) <= _MAX_PADDING:
        raise DamagedShardError(shard, f"it breaks off after {len(members):,} files")
    return members


def _files(shard: str, members: list[tarfile.TarInfo], skips: Skips) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each file's name, with the member that holds its bytes. For a link, that is another one."""
    regular = {posixpath.normpath(member.name): member for member in members if member.isfile()}
    for member in members:
        name = posixpath.normpath(member.name)
        if member.isdir() or any(map(is_litter, name.split("/"))):
            continue
        link = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
        if target := member if member.isfile() else regular.get(posixpath.normpath(link)):
            yield name, target
        elif is_picture(name):
            skips.add(f"{shard}/{name}", "it is a link to a file outside the shard")


def _field_key(picture: str, fields: dict[str, Members], owned: set[str]) -> str:
    """`a.v1.jpg` goes with `a.v1.txt`. Failing that it goes with `a.txt`, as in webdataset, unless `a.jpg` does."""
    key = picture.rpartition(".")[0]
    folder, slash, name = picture.rpartition("/")
    short = folder + slash + name.partition(".")[0]
    return key if key in fields or short in owned else short


def _read_field(file: BinaryIO, member: tarfile.TarInfo) -> str:
    if member.size > MAX_FIELD_BYTES:
        raise ValueError(f"{member.name} is larger than the limit of {MAX_FIELD_BYTES >> 20} MiB")
    file.seek(member.offset_data)
    return decode(file.read(member.size))


def _sample(path: str, location: Location, texts: dict[str, str]) -> Sample:
    parsed: Any = json.loads(texts.get("json") or "{}")
    metadata = parsed if isinstance(parsed, dict) else {"json": parsed}
    label = tidy(as_text(metadata.pop(CLASS_NAME, None)) or texts.get("cls", ""))
    captions = lines(texts["txt"]) if "txt" in texts else as_captions(metadata.get("caption"))
    return Sample(path, location, captions, label or None, metadata)
