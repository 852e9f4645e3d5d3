"""`serve` and `demo`."""

from functools import partial
from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.web import DEFAULT_PORT

_port = click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, metavar="N", help="0 takes any free one."
)
_browser = partial(click.option, "--browser/--no-browser", help="Open the page in a browser.")


@click.command()
@options.index
@_port
@_browser(default=False)
@options.index_model
@options.device
@options.exact
def serve(**settings: Any) -> None:
    """Serve an index's search page and HTTP API to this machine."""
    mmretrieval.serve(**settings)


@click.command()
@click.argument("folder", required=False)
@_port
@_browser(default=True)
@options.model
@options.device
@options.exact
def demo(**settings: Any) -> None:
    """Index a folder, or sample photos, and open the search page."""
    mmretrieval.demo(**settings)


COMMANDS = (demo, serve)
