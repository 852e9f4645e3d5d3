"""What the catalogue records about the FAISS file."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from mmretrieval.index.store import Store

EXACT_ROWS = 50_000
"""Up to this many vectors, comparing with each takes about as long as encoding a query."""
TOP = 10
"""Recall is tuned and measured for this many results."""
RECALL_TARGET = 0.98


@dataclass(frozen=True)
class Structure:
    """The file holds the first `rows` vectors. It is derived from them, and is replaced but never changed."""

    file: str
    size: int
    kind: str
    """As FAISS's `index_factory` spells it."""
    rows: int
    trained_rows: int
    tuned_rows: int = 0
    probes: int = 0
    """How many of its lists a search scans."""
    depth: int = 0
    """How many candidates are scored again from the stored vectors."""
    text_recall: float | None = None
    """None if the model reads no text."""
    picture_recall: float = 0

    @classmethod
    def of(cls, store: Store) -> Self | None:
        """None if the file is missing or cut off, too."""
        if record := store.catalogue.setting("structure"):
            found = cls(**json.loads(record))
            try:
                return found if (store.home / found.file).stat().st_size == found.size else None
            except FileNotFoundError:
                pass
        return None

    def save(self, store: Store) -> None:
        store.catalogue.set_setting("structure", json.dumps(asdict(self)))

    @property
    def recall(self) -> float:
        return min(recall for recall in (self.text_recall, self.picture_recall) if recall is not None)
