"""`classify`."""

from typing import TYPE_CHECKING, Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_csv, print_json, print_table
from mmretrieval.errors import UserError

if TYPE_CHECKING:
    from mmretrieval.search.classify import Classification


@click.command(epilog=options.SOURCE_HELP)
@options.source
@options.prompts
@click.option("--top", "--top-k", type=options.POSITIVE, default=3, metavar="K", help="Labels to show for a picture.")
@options.model
@options.device
@options.exact
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def classify(as_json: bool, as_csv: bool, **settings: Any) -> None:
    """Give each picture the likeliest of your labels."""
    if as_json and as_csv:
        raise UserError("Choose one of --json and --csv.")
    rows = mmretrieval.classify(**settings)
    (print_json if as_json else _print_csv if as_csv else _print_table)(rows)


def _print_table(rows: "list[Classification]") -> None:
    def cells(row: "Classification") -> list[str]:
        others = ", ".join(f"{guess.label} {guess.score:.1%}" for guess in row.runners_up)
        return [row.path, row.label, f"{row.score:6.1%}", f"{row.cosine:6.3f}", others]

    print_table(["path", "label", " score", "cosine", "runners-up"], map(cells, rows))


def _print_csv(rows: "list[Classification]") -> None:
    def cells(row: "Classification") -> list[str | float]:
        line: list[str | float] = [row.path]
        for guess in (row, *row.runners_up):
            line += [guess.label, round(guess.score, 6), round(guess.cosine, 6)]
        return line

    places = ["", *(f"_{place + 2}" for place in range(len(rows[0].runners_up)))]
    print_csv(["path", *(name + place for place in places for name in ("label", "score", "cosine"))], map(cells, rows))


COMMANDS = (classify,)
