"""Progress bars on standard error."""

import sys
import threading
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(
    title: str, items: Iterable[Any] | None = None, *, total: int | None = None, unit: str, **options: Any
) -> "tqdm[Any]":
    """A bar with rate and time left. It stays hidden for quick jobs, and a log gets a line every ten seconds."""
    style: dict[str, Any] = {"mininterval": 0.2, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        style = {"mininterval": 10, "file": _Log(), "position": 0}
    return _bar()(
        items, title, total, unit=f" {unit}", delay=1, miniters=1, smoothing=0.05, leave=False, **style, **options
    )


@cache
def _bar() -> "type[tqdm[Any]]":
    from tqdm import tqdm

    class Bar(tqdm):
        # tqdm's own lock is shared with forks, and one that is killed while holding it would hang this process.
        _lock = threading.RLock()
        monitor_interval = 0

    return Bar


class _Log:
    """Turns a bar's redrawing into whole lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
