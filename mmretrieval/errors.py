"""The errors that a user can put right."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_NO_ROOM = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    "disk is full",  # SQLite
    r"\d+ requested and \d+ written",  # NumPy
    "not enough (free )?space",  # NumPy, and Windows
)


class UserError(Exception):
    """A mistake in what was asked. The message is one sentence that names the cause and the fix."""


class UnreadableError(UserError):
    """One picture or sample cannot be read. A job over many of them skips it and goes on."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


def reason(error: BaseException) -> str:
    """A library's exception as a short clause that fits into one of our sentences."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".: ")


def is_full_disk(error: BaseException) -> bool:
    """SQLite, NumPy and the libraries in Rust give no error number, so this goes by their words."""
    return not isinstance(error, UserError) and any(re.search(words, str(error), re.I) for words in _NO_ROOM)


@contextmanager
def on_full_disk(refusal: Callable[[Exception], UserError]) -> Iterator[None]:
    """Raises the refusal in place of whatever a library raises for a full disk."""
    try:
        yield
    except Exception as error:
        if is_full_disk(error):
            raise refusal(error) from error
        raise
