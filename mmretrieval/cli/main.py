"""The `mmretrieval` command."""

import atexit
import gc
import io
import logging
import sqlite3
import sys

import click

from mmretrieval.cli import classify, data, evaluate, index, search, train, web
from mmretrieval.cli.output import printable
from mmretrieval.errors import UserError, reason

_MODULES = (web, index, search, classify, data, train, evaluate)


@click.group(
    commands=[command for module in _MODULES for command in module.COMMANDS],
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120, "show_default": True},
)
@click.version_option(package_name="mmretrieval")
def app() -> None:
    """Train, index and search CLIP-style image-text models."""


class _Notices(logging.Handler):
    """Writes log lines to standard error, in the place of any progress bar, which then draws itself again below."""

    def emit(self, record: logging.LogRecord) -> None:
        erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_bar + printable(record.getMessage()), file=sys.stderr)


def _skip_last_collection() -> None:
    """Collecting garbage on the way out would add a tenth to a search's time."""
    if "triton" not in sys.modules:  # torch may import it, and it prints a list of all that was not collected.
        gc.freeze()


def main() -> None:
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write a redirected table in its local code page, which lacks most scripts.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log = logging.getLogger("mmretrieval")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="mmretrieval", windows_expand_args=False)
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except (OSError, sqlite3.OperationalError) as error:  # A full disk, or a folder that is not ours to write in.
        file = getattr(error, "filename", None)
        sys.exit(f"Error: {printable(reason(error) + (f': {file}' if file else ''))}.")
