"""Work on pictures in threads. Decoders and inference runtimes release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.errors import UnreadableError, UserError

T = TypeVar("T")
R = TypeVar("R")

CORES_VARIABLE = "MMRETRIEVAL_CORES"


@cache
def core_count() -> int:
    """The cores that this process may use. A container sees all of its host's, but may have a quota of fewer."""
    if chosen := os.environ.get(CORES_VARIABLE):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise UserError(f"{CORES_VARIABLE} is {chosen!r}; set it to a number of cores, such as 4.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, -(-quota // period))
    return cores


def limit_cores(cores: int) -> None:
    """For this process and those that it starts, when it is one of several on a machine."""
    os.environ[CORES_VARIABLE] = str(cores)
    core_count.cache_clear()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, *, ahead: int = 0
) -> Generator[R, None, None]:
    """Like `map`, in threads and in order. It runs `ahead` items ahead or two a worker, so memory stays bounded."""
    workers = workers or core_count()
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= max(2 * workers, ahead + 1):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def attempt(function: Callable[[T], R], item: T) -> R | UnreadableError:
    """Returns the error for an unreadable item, where raising it would lose the rest of a batch."""
    try:
        return function(item)
    except UnreadableError as error:
        return error.with_traceback(None)  # Its frames hold the picture.


def map_readable(
    function: Callable[[Sample], R], samples: Iterable[Sample], skips: Skips
) -> Iterator[tuple[Sample, R]]:
    """Each sample with its result, in order. Unreadable ones are skipped."""
    return readable(map_ahead(lambda sample: (sample, attempt(function, sample)), samples), skips)


def readable(outcomes: Iterable[tuple[T, R | UnreadableError]], skips: Skips) -> Iterator[tuple[T, R]]:
    """The items that have a result. The others are skipped."""
    for item, result in outcomes:
        if isinstance(result, UnreadableError):
            skips.add_error(result)
        else:
            yield item, result
