"""From a folder of pictures to an open page, in one step."""

from mmretrieval.cache import entry_path
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.sources import expand, source_parts
from mmretrieval.encode.model import ModelLike, load_model
from mmretrieval.files import StrPath
from mmretrieval.index.update import update_index
from mmretrieval.models.names import DEFAULT_MODEL
from mmretrieval.search.query import Index
from mmretrieval.web import DEFAULT_PORT
from mmretrieval.web.server import listen, run


def demo(
    folder: StrPath | None = None,
    *,
    port: int = DEFAULT_PORT,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
    browser: bool = True,
) -> None:
    """Indexes a folder, or the sample photos, and serves the page until it is interrupted.

    The index is kept in the cache, one for each folder and model, so the next run embeds only what is new.
    """
    source = source_parts(example_pictures() if folder is None else folder)
    for part in source:
        expand(part)  # A mistyped folder should not cost a model's download.
    with listen(port) as listener:
        loaded = load_model(model, device=device, exact=exact)
        index = entry_path("demos", (source, loaded.checkpoint.fingerprint))
        update_index(source, index, model=loaded, prune=True)
        with Index.open(index, model=loaded) as opened:
            run(opened, listener, browser=browser)
