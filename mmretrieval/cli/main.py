"""The `mmretrieval` command."""

import io
import logging
import sqlite3
import sys

from typer import Typer

from mmretrieval.cli import classify, data, evaluate, index, train, web
from mmretrieval.cli.output import printable
from mmretrieval.errors import UserError, reason

app = Typer(
    help="Train, index and search CLIP-style image-text models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
_COMMANDS = (
    web.demo,
    index.index,
    index.search,
    web.serve,
    index.info,
    classify.classify,
    data.embed,
    data.pack,
    train.train,
)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(evaluate.app, name="eval")


class _Notices(logging.Handler):
    """Writes log lines to standard error, in the place of any progress bar, which then draws itself again below."""

    def emit(self, record: logging.LogRecord) -> None:
        erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_bar + printable(record.getMessage()), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("mmretrieval")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="mmretrieval")
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except (OSError, sqlite3.OperationalError) as error:  # A full disk, or a folder that is not ours to write in.
        file = getattr(error, "filename", None)
        sys.exit(f"Error: {printable(reason(error) + (f': {file}' if file else ''))}.")
