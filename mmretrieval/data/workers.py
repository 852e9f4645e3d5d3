"""Work on pictures in other processes: free of the interpreter's lock, and a crashing decoder takes only its own."""

import atexit
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import tee
from operator import attrgetter
from typing import Any, TypeVar

from mmretrieval.data.parallel import batched, core_count, map_ahead, readable
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.worker import Worker, WorkerDiedError, job_of
from mmretrieval.errors import UnreadableError

T = TypeVar("T")
R = TypeVar("R")

_idle: deque[Worker] = deque()
"""Workers start when there is a chunk for them, and then serve every map of this process."""


def map_in_workers(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    workers: int | None = None,
    chunk: int = 16,
    ahead: int = 0,
    name: Callable[[T], str] = attrgetter("path"),
) -> Generator[R | UnreadableError, None, None]:
    """Like `map`, lazily and in order, in one process a core. `items` may be endless.

    `function` and the items are pickled, and must need neither torch nor faiss. An `UnreadableError` that it raises
    takes the place of the item's result, and so does one for an item that kills its worker, which `name` names.

    A worker takes `chunk` items at once. Their results' arrays share one block of memory, so copy one to keep it
    for long. Up to `ahead` items are prepared in advance, and at least two chunks a worker.
    """
    workers = workers or core_count()
    run = partial(_run_chunk, job_of(function), name)
    with closing(map_ahead(run, batched(items, chunk), workers, ahead=-(-ahead // chunk))) as chunks:
        for results in chunks:
            yield from results


def map_readable_in_workers(
    function: Callable[[Sample], R], samples: Iterable[Sample], skips: Skips, *, chunk: int = 16
) -> Iterator[tuple[Sample, R]]:
    """`map_readable` for a function that decodes pictures."""
    samples, sent = tee(samples)
    return readable(zip(samples, map_in_workers(function, sent, chunk=chunk), strict=True), skips)


def _run_chunk(job: bytes, name: Callable[[T], str], items: list[T]) -> list[Any]:
    with suppress(WorkerDiedError), _using(_idle_worker() or Worker()) as worker:
        return worker.run(job, items)
    # The death may have had another cause, so an item is blamed only if it kills a new worker by itself.
    results: list[Any] = []
    while len(results) < len(items):
        try:
            with _using(Worker()) as worker:
                for item in items[len(results) :]:
                    results += worker.run(job, [item])
        except WorkerDiedError as error:
            results.append(UnreadableError(name(items[len(results)]), f"it crashed the decoder ({error})"))
    return results


def _idle_worker() -> Worker | None:
    with suppress(IndexError):
        while not (worker := _idle.pop()).alive:
            worker.close()
        return worker
    return None


@contextmanager
def _using(worker: Worker) -> Iterator[Worker]:
    try:
        yield worker
    except BaseException:
        worker.close()
        raise
    _idle.append(worker)


@atexit.register
def stop_workers() -> None:
    """Ends the idle workers now. The next map starts new ones."""
    while worker := _idle_worker():
        worker.close()
