"""Letting Ctrl-C and SIGTERM wait for a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains each signal as it arrives. The first takes its usual effect when the block ends."""
    received: list[int] = []
    # Python lets only the main thread handle signals.
    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {kind: signal.signal(kind, lambda number, _: received.append(number)) for kind in wanted}
    try:
        yield received
    finally:
        for kind, handler in usual.items():
            signal.signal(kind, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The usual effect may be none, but the block has cut its work short.
