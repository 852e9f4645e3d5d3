"""`classify`."""

import logging
from typing import TYPE_CHECKING, Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.filters import filters
from mmretrieval.cli.output import counted, print_csv, print_json, print_table
from mmretrieval.errors import UserError
from mmretrieval.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from mmretrieval.search.classify import Classification, Guess

log = logging.getLogger(__name__)

_INDEX_FLAGS = ("save_tags", "folder", "since", "until", "where")


@click.command(epilog=options.SOURCE_HELP)
@click.argument("source", nargs=-1)
@click.option("--index", metavar="DIR", help="In place of a SOURCE: an index's pictures, from their stored vectors.")
@options.prompts
@click.option("--top", "--top-k", type=options.POSITIVE, default=3, metavar="K", help="Labels to show for a picture.")
@click.option("--allow-none", is_flag=True, help='Answer "none of these" where the likeliest label does not fit.')
@click.option("--multi-label", is_flag=True, help="Give a picture every label that fits, which may be none.")
@click.option("--min-fit", type=click.FloatRange(0, 10), metavar="X", help="How well a label must fit. Default: 2.25.")
@click.option("--save-tags", is_flag=True, help="Keep the labels with the --index, for search --tag.")
@filters
@click.option("--model", metavar="NAME", help=f"{options.MODEL_HELP} Default: the index's, or {DEFAULT_MODEL}.")
@options.device
@options.exact
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def classify(
    source: tuple[str, ...], index: str | None, min_fit: float | None, as_json: bool, as_csv: bool, **settings: Any
) -> None:
    """Give each picture the likeliest of your labels."""
    if as_json and as_csv:
        raise UserError("Choose one of --json and --csv.")
    if bool(source) == bool(index):
        raise UserError("Give the pictures once: either a SOURCE or --index DIR.")
    if min_fit is not None:
        settings |= {"min_fit": min_fit, "allow_none": True}
    rows = _of_index(index, **settings) if index else _of_source(source, **settings)
    if as_json:
        print_json(rows)
    elif as_csv:
        _print_csv(rows, min(settings["top"], len(set(settings["labels"]))), settings["multi_label"])
    else:
        _print_table(rows)


def _of_index(
    folder_of_index: str, model: str | None, device: str, exact: bool, **settings: Any
) -> "list[Classification]":
    with mmretrieval.Index.open(folder_of_index, model=model, device=device, exact=exact) as index:
        rows = index.classify(**settings)
    if settings["save_tags"]:
        log.info(
            "Tagged %s; filter by a tag with search --tag.", counted(sum(bool(row.labels) for row in rows), "file")
        )
    return rows


def _of_source(source: tuple[str, ...], model: str | None, **settings: Any) -> "list[Classification]":
    for name in _INDEX_FLAGS:
        if settings.pop(name):
            raise UserError(f"--{name.replace('_', '-')} needs an index; give --index DIR in place of the SOURCE.")
    return mmretrieval.classify(source, model=model or DEFAULT_MODEL, **settings)


def _print_table(rows: "list[Classification]") -> None:
    def cells(row: "Classification") -> list[str]:
        others = ", ".join(f"{guess.label} {guess.score:.1%}" for guess in row.runners_up if not guess.fits)
        if not row.labels:
            return [row.path, "(none of these)", "", "", others]
        return [row.path, ", ".join(row.labels), f"{row.score:6.1%}", f"{row.cosine:6.3f}", others]

    print_table(["path", "label", " score", "cosine", "runners-up"], map(cells, rows))


def _print_csv(rows: "list[Classification]", top: int, multi_label: bool) -> None:
    def cells(row: "Classification") -> list[str | float]:
        line: list[str | float] = [row.path, "; ".join(row.labels)] if multi_label else [row.path]
        guesses: list[Classification | Guess] = [row, *row.runners_up]
        for guess in guesses[:top]:
            line += [guess.label, round(guess.score or 0, 6), round(guess.cosine or 0, 6)] if guess.label else [""] * 3
        return line

    places = ["", *(f"_{place}" for place in range(2, top + 1))]
    header = ["path", "labels"] if multi_label else ["path"]
    print_csv([*header, *(name + place for place in places for name in ("label", "score", "cosine"))], map(cells, rows))


COMMANDS = (classify,)
