"""What a run did to an index."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexReport:
    count: int
    embedded: int
    removed: int
    skipped: dict[str, str]
