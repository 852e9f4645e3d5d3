"""Keeping a long run's log to what is news."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_warnings(logger: str) -> Iterator[None]:
    """Hides the warnings of a package or module for a while. Its errors still show."""
    log = logging.getLogger(logger)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
