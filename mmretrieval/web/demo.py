"""From a folder of pictures to an open page, in one step."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath

from mmretrieval.cache import entry_path
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.sources import expand, source_parts
from mmretrieval.encode.model import ModelLike, load_model
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath
from mmretrieval.index.update import IndexReport, update_index
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.search.query import Index
from mmretrieval.web import DEFAULT_HOST, DEFAULT_PORT
from mmretrieval.web.access import Access
from mmretrieval.web.library import Libraries, Library
from mmretrieval.web.messages import Indexing
from mmretrieval.web.server import listen, run

log = logging.getLogger(__name__)


def demo(
    folder: StrPath | None = None,
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    password: str | None = None,
    public: Sequence[str] = (),
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    browser: bool = True,
) -> None:
    """Serves a folder, or the sample photos, while it is being indexed and until it is interrupted.

    The index is kept in the cache, one for each folder and model, so the next run embeds only what is new.
    """
    access, source = Access(host, password, public), source_parts(example_pictures() if folder is None else folder)
    for part in source:
        expand(part)  # A mistyped folder should not cost a model's download.
    with listen(host, port) as listener:
        loaded = load_model(model, device=device, exact=exact)
        loaded.warm_up()
        index = entry_path("demos", (source, loaded.checkpoint.fingerprint))
        update = partial(update_index, source, index, model=loaded, prune=True)
        with _in_background(update) as indexing, Index.open(index, model=loaded) as opened:
            log.info("The index, with any marks that you make, is in %s.", index)
            name = "samples" if folder is None else PurePath(source[0]).name
            run(Libraries([Library(name, opened, indexing)]), access, listener, browser=browser)


@contextmanager
def _in_background(update: Callable[..., IndexReport]) -> Iterator[Callable[[], Indexing | None]]:
    """Starts an update, and waits until its index can be opened. Yields a function that says how far it is."""
    progress, begun, stopping = Indexing(), threading.Event(), threading.Event()

    def on_progress(done: int, total: int) -> None:
        progress.done, progress.total = done, total
        if stopping.is_set():
            raise KeyboardInterrupt  # Ctrl+C reaches only the main thread.
        begun.set()

    def on_end(job: Future[IndexReport]) -> None:
        if (error := job.exception()) is None:
            log.info("Indexing is done: %s pictures.", f"{job.result().count:,}")
        elif not stopping.is_set():
            progress.failure = str(error) if isinstance(error, UserError) else f"{reason(error)}."
            log.error("Indexing stopped: %s", progress.failure)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(update, on_progress=on_progress)
        try:
            job.add_done_callback(lambda _: begun.set())
            begun.wait()
            if job.done():
                job.result()
            job.add_done_callback(on_end)
            yield lambda: None if job.done() and not job.exception() else progress
        finally:
            stopping.set()
