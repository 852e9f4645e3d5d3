"""`serve` and `demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmretrieval
from mmretrieval.cli.options import Device, Exact, IndexFolder, IndexModel, ModelName
from mmretrieval.web import DEFAULT_PORT

Port = Annotated[int, Option("--port", min=0, max=65535, help="The port on this machine; 0 takes any free one.")]
Browser = Annotated[bool, Option("--browser/--no-browser", help="Open the page in a browser.")]


def serve(
    folder: IndexFolder,
    port: Port = DEFAULT_PORT,
    browser: Browser = False,
    model: IndexModel = None,
    device: Device = "auto",
    exact: Exact = False,
) -> None:
    """Serve an index's search page and HTTP API to this machine."""
    mmretrieval.serve(folder, port=port, browser=browser, model=model, device=device, exact=exact)


def demo(
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Your pictures. Default: sample photos.", show_default=False)
    ] = None,
    port: Port = DEFAULT_PORT,
    browser: Browser = True,
    model: ModelName = "quality",
    device: Device = "auto",
    exact: Exact = False,
) -> None:
    """Index a folder, or sample photos, and open the search page."""
    mmretrieval.demo(folder, port=port, browser=browser, model=model, device=device, exact=exact)
