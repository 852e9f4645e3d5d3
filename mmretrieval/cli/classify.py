"""`classify`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_csv, print_json, print_table
from mmretrieval.errors import UserError
from mmretrieval.models.names import DEFAULT_MODEL

if TYPE_CHECKING:
    from mmretrieval.search.classify import Classification


def classify(
    sources: options.Sources,
    labels: options.Labels = None,
    labels_file: options.LabelsFile = None,
    templates: options.Templates = None,
    templates_file: options.TemplatesFile = None,
    top: Annotated[int, Option("--top", "--top-k", min=1, help="How many labels to show for each picture.")] = 3,
    model: options.ModelName = DEFAULT_MODEL,
    device: options.Device = "auto",
    exact: options.Exact = False,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Give each picture the likeliest of your labels, with no training."""
    if as_json and as_csv:
        raise UserError("Choose one of --json and --csv.")
    rows = mmretrieval.classify(
        sources,
        options.chosen_labels(labels, labels_file),
        templates=options.chosen_templates(templates, templates_file),
        model=model,
        device=device,
        exact=exact,
        top=top,
    )
    (print_json if as_json else _print_csv if as_csv else _print_table)(rows)


def _print_table(rows: "list[Classification]") -> None:
    def cells(row: "Classification") -> list[str]:
        others = ", ".join(f"{guess.label} {guess.score:.1%}" for guess in row.runners_up)
        return [row.path, row.label, f"{row.score:6.1%}", f"{row.cosine:6.3f}", others]

    print_table(["path", "label", " score", "cosine", "runners-up"], map(cells, rows))


def _print_csv(rows: "list[Classification]") -> None:
    def cells(row: "Classification") -> list[str | float]:
        guesses = [(guess.label, round(guess.score, 6), round(guess.cosine, 6)) for guess in (row, *row.runners_up)]  # type: ignore[attr-defined]
        return [row.path, *(cell for guess in guesses for cell in guess)]

    places = ["", *(f"_{place + 2}" for place in range(len(rows[0].runners_up)))]
    print_csv(["path", *(name + place for place in places for name in ("label", "score", "cosine"))], map(cells, rows))
