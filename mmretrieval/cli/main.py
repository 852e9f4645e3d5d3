"""The `mmretrieval` command."""

import io
import logging
import sqlite3
import sys

from typer import Typer

from mmretrieval.cli import classify, data, evaluate, index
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
for command in (index.index, index.search, index.info, classify.classify, data.embed, data.pack):
    app.command()(command)
app.add_typer(evaluate.app, name="eval")


class _Notices(logging.Handler):
    """Writes log lines to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(printable(record.getMessage()), file=sys.stderr)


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
