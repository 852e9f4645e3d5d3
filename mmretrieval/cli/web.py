"""`serve` and `demo`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.web import DEFAULT_HOST, DEFAULT_PORT, PASSWORD_VARIABLE

_ACCESS = (
    click.option(
        "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, metavar="N", help="0 takes any free one."
    ),
    click.option(
        "--host", default=DEFAULT_HOST, metavar="ADDRESS", help="Beyond loopback, needs a password or --public."
    ),
    click.option(
        "--password",
        envvar=PASSWORD_VARIABLE,
        help=f"Guards every route. Better set {PASSWORD_VARIABLE}, which other users of this machine cannot see.",
    ),
    click.option("--public", multiple=True, metavar="HOST", help="Let everyone read, under this host name."),
)
_browser = partial(click.option, "--browser/--no-browser", help="Open the page in a browser.")


def _access(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_ACCESS):
        command = option(command)
    return command


@click.command()
@click.option("--index", metavar="DIR", required=True, multiple=True, help="The index's folder. Give two to compare.")
@_access
@_browser(default=False)
@options.index_model
@options.device
@options.exact
def serve(**settings: Any) -> None:
    """Serve an index's search page and HTTP API."""
    mmretrieval.serve(**settings)


@click.command()
@click.argument("folder", required=False)
@_access
@_browser(default=True)
@options.model
@options.device
@options.exact
def demo(**settings: Any) -> None:
    """Index a folder, or sample photos, and open the search page."""
    mmretrieval.demo(**settings)


COMMANDS = (demo, serve)
