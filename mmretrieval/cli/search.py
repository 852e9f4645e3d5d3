"""`search`, `duplicates`, `marks` and `tags`."""

import logging
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.filters import filters
from mmretrieval.cli.output import counted, print_json, print_table, printable
from mmretrieval.errors import UserError

if TYPE_CHECKING:
    from mmretrieval.search.captions import CaptionHit
    from mmretrieval.search.terms import Term

log = logging.getLogger(__name__)

_WEIGHTED = re.compile(r"(.+)\^(\d+\.?\d*|\.\d+)", re.ASCII | re.DOTALL)


@click.command(epilog="--image, --like, --avoid and --avoid-image can be repeated, and can end in a weight: 'snow^2'.")
@click.argument("text", nargs=-1)
@click.option("--image", "images", metavar="FILE", multiple=True, help="Look for pictures like this one.")
@click.option("--like", metavar="TEXT", multiple=True, help="Another text to look for.")
@click.option("--avoid", metavar="TEXT", multiple=True, help="Something that the pictures should not show.")
@click.option("--avoid-image", "avoid_images", metavar="FILE", multiple=True, help="A picture to move away from.")
@click.option("--captions", is_flag=True, help="Look for captions that fit the --image, and not for pictures.")
@options.index
@click.option("--top", type=options.POSITIVE, default=10, metavar="N", help="How many results.")
@filters
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only pictures with this tag.")
@click.option("--marks/--no-marks", default=True, help="Refine the search by the results that were marked for it.")
@options.index_model
@options.device
@options.exact
@options.as_json
def search(
    text: tuple[str, ...], captions: bool, index: str, top: int, marks: bool, as_json: bool, **flags: Any
) -> None:
    """Find pictures by text, by picture, or by a mix of them."""
    settings = {name: flags.pop(name) for name in ("model", "device", "exact")}
    images = flags.pop("images")
    if captions and (len(images) != 1 or text or any(flags.values())):
        raise UserError("--captions takes one --image, and no text or filter; leave the rest out.")
    with mmretrieval.Index.open(index, **settings) as opened:
        if captions:
            return _print_captions(opened.search_captions(images[0], top), as_json)
        like: list[Term] = [*_pictures(images), *map(_weighted, flags.pop("like"))]
        avoid: list[Term] = [*_pictures(flags.pop("avoid_images")), *map(_weighted, flags.pop("avoid"))]
        hits = opened.search(" ".join(text), like=like, avoid=avoid, top=top, marks=marks, **flags)
    for notice in hits.notices:
        log.warning("%s", notice)
    if as_json:
        return print_json(hits)
    rows = [[f"{hit.score:.3f}", hit.path, f"and {len(hit.copies)} identical" if hit.copies else ""] for hit in hits]
    return print_table(["score", "path", ""] if rows else None, rows)


@click.command()
@options.index
@click.option(
    "--threshold",
    type=float,
    metavar="COSINE",
    help="Group all pictures this similar, such as 0.95, without comparing their pixels. It finds bursts too.",
)
@filters
@options.as_json
def duplicates(index: str, as_json: bool, **settings: Any) -> None:
    """List groups of identical and near-identical pictures. Nothing is deleted."""
    with mmretrieval.Index.open(index) as opened:
        groups = opened.duplicates(**settings)
    if as_json:
        return print_json(groups)
    rows = [[str(number), f"{hit.score:.3f}", hit.path] for number, group in enumerate(groups, 1) for hit in group]
    print_table(["group", "score", "path"] if rows else None, rows)
    return log.info("%s in %s.", counted(len(rows), "file"), counted(len(groups), "group"))


@click.command()
@options.index
@options.out
@options.as_json
def marks(index: str, out: Path, as_json: bool) -> None:
    """Turn the results that were marked good and bad into triplets to train on."""
    with mmretrieval.Index.open(index) as opened:
        report = opened.export_marks(out)
        model = opened.info()["model"]
    if report.one_sided:
        log.warning("Searches left out for want of a good or a bad picture: %s.", f"{report.one_sided:,}")
    if as_json:
        return print_json(report)
    command = ["mmretrieval", "train", "--config", "triplet-marks", "--train-data", report.table, "--model", model]
    print(f"Wrote {counted(report.triplets, 'triplet')} of {counted(report.pictures, 'picture')}. Train with:")
    return print(printable(shlex.join([*command, "--out", "tuned"])))


@click.command()
@options.index
@click.option("--remove", metavar="TAG", multiple=True, help="Take this tag off all pictures.")
@options.as_json
def tags(index: str, remove: tuple[str, ...], as_json: bool) -> None:
    """List the tags that classify --save-tags has saved."""
    with mmretrieval.Index.open(index) as opened:
        for tag in remove:
            opened.remove_tag(tag)
        counts = opened.tags()
    if as_json:
        return print_json(counts)
    return print_table(["tag", "pictures"], ([tag, f"{count:,}"] for tag, count in counts.items()))


def _weighted(term: str) -> tuple[str, float]:
    match = _WEIGHTED.fullmatch(term)
    return (match[1], float(match[2])) if match else (term, 1.0)


def _pictures(files: Iterable[str]) -> "list[tuple[_Named, float]]":
    weighted = ((file, 1.0) if os.path.exists(file) else _weighted(file) for file in files)  # noqa: PTH110 - never raises
    return [(_Named(file), weight) for file, weight in weighted]


class _Named(os.PathLike[str]):
    """A path as it was typed. `Path` would change the `//` of a remote shard's address."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __fspath__(self) -> str:
        return self._name


def _print_captions(hits: "list[CaptionHit]", as_json: bool) -> None:
    if as_json:
        return print_json(hits)
    return print_table(["score", "caption", "path"], ([f"{hit.score:.3f}", hit.caption, hit.path] for hit in hits))


COMMANDS = (search, duplicates, tags, marks)
