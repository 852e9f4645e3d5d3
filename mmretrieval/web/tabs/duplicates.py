"""The tab that shows groups of near-identical pictures."""

import gradio as gr

from mmretrieval.web.components import DIRECT, markup, noting_mistakes, render
from mmretrieval.web.library import Library
from mmretrieval.web.messages import MAX_RESULTS, as_results

GROUPS_A_PAGE = 20
_QUICK = 10_000
"""In a larger library the search is slow, so it waits for a click."""


def duplicates_tab(library: Library) -> None:
    with gr.Tab("Duplicates") as tab:
        groups = markup(render("duplicates", groups=None, looking=True), scripts=["grid"], elem_id="duplicates")

    def on_opening() -> str:
        is_quick = library.health().count <= _QUICK
        return _groups(library, pages=1) if is_quick else render("duplicates", groups=None, looking=False)

    def load_more(event: gr.EventData) -> str:
        return _groups(library, max(1, int(event.pages)))

    tab.select(on_opening, outputs=groups, **DIRECT)
    groups.more(load_more, outputs=groups, **DIRECT)


def _groups(library: Library, pages: int) -> str:
    mistakes: list[str] = []
    with noting_mistakes(mistakes):
        found, count = library.duplicates(), min(pages * GROUPS_A_PAGE, MAX_RESULTS)
        groups = [as_results(group) for group in found[:count]]
        more = count < min(len(found), MAX_RESULTS)
        return render("duplicates", groups=groups, total=len(found), pages=pages, more=more, index=library.name)
    return render("notices", notices=mistakes)
