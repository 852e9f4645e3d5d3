"""Flags that several commands share."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmretrieval.errors import UserError

MODEL_HELP = "quality, fast, an open_clip ARCH/TAG or hf-hub: name, a transformers id, or a model folder."

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE...",
        help="A picture, a folder, a table (CSV, TSV, JSON Lines, Parquet), COCO captions, or shards.",
        show_default=False,
    ),
]
ModelName = Annotated[str, Option("--model", help=MODEL_HELP)]
IndexModel = Annotated[str | None, Option("--model", help="Fail unless the index was made with this model.")]
IndexFolder = Annotated[Path, Option("--index", metavar="DIR", help="The index's folder.", show_default=False)]
OutFolder = Annotated[Path, Option("--out", metavar="DIR", help="A new or empty folder.", show_default=False)]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda, cuda:1, mps, ...")]
Exact = Annotated[bool, Option("--exact", help="Run the model in float32 in its own library, not in the fast engine.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON value.")]
Labels = Annotated[str | None, Option("--labels", help='Labels or whole prompts, with commas between: cat,"dog, wet".')]
LabelsFile = Annotated[Path | None, Option("--labels-file", help="Labels or whole prompts, one a line.")]
Templates = Annotated[
    list[str] | None,
    Option("--template", help="A prompt with {} or {c} for the label; may be repeated. Default: a photo of a {}."),
]
TemplatesFile = Annotated[Path | None, Option("--templates-file", help="Templates, one a line; they are averaged.")]


def chosen_labels(labels: str | None, file: Path | None) -> list[str]:
    from mmretrieval.data.text import read_lines

    if labels is None and file is not None:
        return read_lines(file)
    if labels is None or file is not None:
        raise UserError("Give the labels once: either --labels cat,dog or --labels-file FILE.")
    rows = csv.reader(labels.replace("，", ",").splitlines(), skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]


def chosen_templates(templates: list[str] | None, file: Path | None) -> list[str]:
    from mmretrieval.data.text import read_lines

    return [*(templates or []), *(read_lines(file) if file else [])]
