"""Flags that several commands share."""

import csv
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from mmretrieval.errors import UserError
from mmretrieval.models import DEFAULT_MODEL

MODEL_HELP = "quality, fast, an open_clip ARCH/TAG or hf-hub: name, a transformers id, or a model folder."
SOURCE_HELP = (
    "A SOURCE is a picture, a folder, a table (CSV, TSV, JSON Lines, Parquet), COCO captions, "
    "or shards (a file, a folder, a glob, {000..099} braces, :: between several)."
)
POSITIVE = click.IntRange(min=1)

source = click.argument("source", nargs=-1, required=True)
index = click.option("--index", metavar="DIR", required=True, help="The index's folder.")
out = click.option("--out", type=Path, metavar="DIR", required=True, help="A new or empty folder.")
model = click.option("--model", metavar="NAME", default=DEFAULT_MODEL, help=MODEL_HELP)
index_model = click.option("--model", metavar="NAME", help="Fail unless the index was made with this model.")
device = click.option("--device", metavar="NAME", default="auto", help="cpu, cuda, cuda:1, mps, ...")
exact = click.option("--exact", is_flag=True, help="Run the model in float32 in its own library. Slower.")
label_field = click.option("--label-field", metavar="NAME", help="Take labels from this JSON field or table column.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def prompts(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags for labels and templates, and hands the command the lists `labels` and `templates`."""

    @click.option("--labels", metavar="A,B", help='Labels or whole prompts, with commas between: cat,"dog, wet".')
    @click.option("--labels-file", metavar="FILE", help="Labels or whole prompts, one a line.")
    @click.option("--template", multiple=True, help="A prompt with {} or {c} for the label. Default: a photo of a {}.")
    @click.option("--templates-file", metavar="FILE", help="Templates, one a line. Several are averaged.")
    @wraps(command)
    def with_lists(
        labels: str | None, labels_file: str | None, template: tuple[str, ...], templates_file: str | None, **rest: Any
    ) -> None:
        from mmretrieval.data.text import read_lines

        if bool(labels) == bool(labels_file):
            raise UserError("Give the labels once: either --labels cat,dog or --labels-file FILE.")
        listed = read_lines(labels_file) if labels_file else []
        command(
            labels=listed if len(listed) > 1 else _split(labels or listed[0]),
            templates=[*template, *(read_lines(templates_file) if templates_file else [])],
            **rest,
        )

    return with_lists


def _split(labels: str) -> list[str]:
    rows = csv.reader(labels.replace("，", ",").splitlines(), skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]
