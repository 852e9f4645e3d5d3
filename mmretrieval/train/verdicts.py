"""Ready-made triplets: a table's rows of a query, a good picture and a bad one."""

from pathlib import Path

from mmretrieval.data.formats import is_table
from mmretrieval.data.listings import locate_pictures
from mmretrieval.data.sample import Location, Sample, Skips, as_captions, as_text
from mmretrieval.data.tables import PICTURE_COLUMNS, read_rows
from mmretrieval.errors import UserError

_COLUMNS = ("query", "query_image", "good", "bad")


def holds_verdicts(part: str) -> bool:
    return is_table(part) and any({"good", "bad"} <= row.keys() for row in _rows(part))


def read_verdicts(part: str, skips: Skips) -> list[Sample]:
    """A sample for each row: the good picture, with the query as its caption, and the other paths as metadata."""
    if not holds_verdicts(part):
        raise UserError(f"{part} is no table of triplets; give it the columns query (or query_image), good, bad.")
    rows = [row | {column: as_text(row.get(column)) for column in _COLUMNS} for row in _rows(part)]
    paths = locate_pictures(Path(part), [row[column] for row in rows for column in _COLUMNS[1:]])
    samples = []
    for number, row in enumerate(rows, 1):
        if row["good"] and row["bad"] and bool(row["query"]) != bool(row["query_image"]):
            row |= {column: paths.get(row[column]) for column in _COLUMNS[1:]}
            samples.append(Sample(row["good"], Location(row["good"]), as_captions(row["query"]), metadata=row))
        else:
            skips.add(f"{part}/row {number}", "it needs good, bad, and one of query and query_image")
    if not samples:
        raise UserError(f"No row of {part} is a whole triplet; fill in good, bad, and query or query_image.")
    return samples


def pictures_of(row: Sample) -> list[str]:
    """The paths of the query's picture if it has one, the good one, and the bad one."""
    return [path for column in _COLUMNS[1:] if (path := row.metadata[column])]


def _rows(table: str) -> list[dict]:
    return read_rows(table, (*_COLUMNS, *PICTURE_COLUMNS))
