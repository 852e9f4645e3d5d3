"""Progress bars on standard error."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")


def progress(
    title: str, items: Iterable[T] | None = None, *, total: int | None = None, unit: str, **options: Any
) -> "tqdm[T]":
    """A bar with rate and time left. It stays hidden for quick jobs, and updates rarely when written to a log."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(items, title, total, unit=f" {unit}", delay=1, mininterval=interval, smoothing=0.05, **options)
