"""`search`."""

from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_json, print_table


@click.command()
@click.argument("text", nargs=-1)
@click.option("--image", metavar="FILE", help="Look for pictures like this one.")
@options.index
@click.option("--top", type=options.POSITIVE, default=10, metavar="N", help="How many results.")
@options.index_model
@options.device
@options.exact
@options.as_json
def search(text: tuple[str, ...], image: str | None, index: str, top: int, as_json: bool, **settings: Any) -> None:
    """Find pictures by text, by picture, or by both."""
    with mmretrieval.Index.open(index, **settings) as opened:
        hits = opened.search(" ".join(text), image=image, top=top)
    if as_json:
        return print_json(hits)
    rows = ([f"{hit.score:.3f}", hit.path, f"and {len(hit.copies)} identical" if hit.copies else ""] for hit in hits)
    return print_table(["score", "path", ""], rows)


COMMANDS = (search,)
