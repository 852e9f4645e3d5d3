"""Progress bars on standard error."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(
    title: str, items: Iterable[Any] | None = None, *, total: int | None = None, unit: str, **options: Any
) -> "tqdm[Any]":
    """A bar with rate and time left. It stays hidden for quick jobs, and a log gets a line every ten seconds."""
    from tqdm import tqdm

    style: dict[str, Any] = {"delay": 1, "mininterval": 0.2, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        style = {"delay": 1, "mininterval": 10, "file": _Log(), "position": 0}
    return tqdm(items, title, total, unit=f" {unit}", smoothing=0.05, leave=False, **style, **options)


class _Log:
    """Turns a bar's redrawing into whole lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
