"""Letting Ctrl-C and SIGTERM wait for a save."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 1


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains each signal as it arrives. The first takes its usual effect when the block ends.

    A further Ctrl-C does not wait, unless it comes so soon that a launcher has only passed the first one on.
    """
    received: list[int] = []
    times: list[float] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    # Python lets only the main thread handle signals.
    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {kind: signal.signal(kind, note) for kind in wanted}
    try:
        yield received
    finally:
        for kind, handler in usual.items():
            signal.signal(kind, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The usual effect may be none, but the block has cut its work short.
