"""The Gradio page: a tab to search in, and a tab to classify in."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

import gradio as gr
from pydantic import ValidationError

from mmretrieval.data.text import lines
from mmretrieval.errors import UserError
from mmretrieval.web.components import Picture, markup, picture_box, render
from mmretrieval.web.library import Library
from mmretrieval.web.messages import (
    MAX_RESULTS,
    MAX_TEXT_LENGTH,
    ClassifyAnswer,
    ClassifyRequest,
    SearchAnswer,
    SearchRequest,
    legible,
    refusal,
)

Answer = TypeVar("Answer", SearchAnswer, ClassifyAnswer)

PAGE_SIZE = 40
_FIRST_LABELS = "person\nanimal\nvehicle\nbuilding\nlandscape\nmeal\ndocument"
_READ_ADDRESS = """() => {
    const address = new URLSearchParams(location.search);
    return [address.get("q") ?? "", address.has("like") ? { like: Number(address.get("like")) } : null];
}"""
# Past Gradio's queue, which polls, and which lets each listener serve one client at a time.
_DIRECT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}


def create_theme() -> gr.themes.Base:
    """With the system's fonts, so that the page fetches none, and with greys that can be read."""
    theme = gr.themes.Base(
        primary_hue="indigo", radius_size="lg", font=["system-ui", "sans-serif"], font_mono=["monospace"]
    )
    return theme.set(
        body_text_color_subdued="*neutral_500",
        body_text_color_subdued_dark="*neutral_400",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        input_background_fill_dark="*neutral_900",
        button_primary_background_fill="*primary_600",
        stat_background_fill="*primary_500",
    )


def create_page(library: Library) -> gr.Blocks:
    with gr.Blocks(title="mmretrieval", analytics_enabled=False, fill_width=True) as page:
        markup(render("masthead", model=_short(library.health().model)))
        with gr.Tab("Search"):
            _search_tab(library, page)
        with gr.Tab("Classify") as tab:
            _classify_tab(library, tab)
    return page


def _search_tab(library: Library, page: gr.Blocks) -> None:
    with gr.Row(elem_id="search-bar"):
        picture = picture_box("Search by picture", elem_id="search-picture", scale=0, min_width=0)
        text = gr.Textbox(
            label="Search text",
            placeholder="Words, or a picture",
            max_lines=1,
            max_length=MAX_TEXT_LENGTH,
            autofocus=True,
            container=False,
            min_width=0,
            elem_id="search-text",
        )
        button = gr.Button("Search", variant="primary", scale=0, min_width=0)
    results = markup(script="results", elem_id="results")
    markup(render("viewer"), script="viewer")

    def load_more(event: gr.EventData) -> str:
        return _results(library, event.text, event.picture, event.count + PAGE_SIZE)

    search = {"fn": partial(_results, library), "inputs": [text, picture], "outputs": results, **_DIRECT}
    gr.on([text.submit, button.click, picture.input], api_name="search", **search)
    for on_new_address in (page.load, results.navigate):
        on_new_address(None, outputs=[text, picture], js=_READ_ADDRESS).then(**search)
    results.more(load_more, outputs=results, **_DIRECT)


def _results(library: Library, text: str | None, picture: Picture | None, count: int = PAGE_SIZE) -> str:
    text = legible(text or "").strip()

    def ask() -> SearchAnswer:
        # One more than is shown tells whether there are more.
        request = SearchRequest(text=text, top=min(count + 1, MAX_RESULTS), **(picture or {}))
        return library.search(request) if text or picture else library.browse(request.top)

    answer = _or_notice(ask, partial(SearchAnswer, hits=[]))
    return render(
        "results",
        query={"text": text, "picture": picture or None, "count": count},
        hits=answer.hits[:count],
        more=len(answer.hits) > count,
        notices=answer.notices,
        total=library.health().count,
    )


def _classify_tab(library: Library, tab: gr.Tab) -> None:
    first = next(({"like": hit.id} for hit in library.browse(1).hits), None)
    with gr.Row(elem_id="classify"):
        with gr.Column(min_width=280):
            picture = picture_box("Choose, drop or paste a picture", first, elem_id="classify-picture")
        with gr.Column(min_width=280):
            labels = gr.Textbox(
                _FIRST_LABELS, label="Labels or whole prompts, one a line", lines=8, max_lines=16, elem_id="labels"
            )
            button = gr.Button("Classify", variant="primary", elem_id="classify-button")
        with gr.Column(min_width=280):
            chart = gr.Label(show_label=False, elem_id="chart")
            notices = markup(elem_id="classify-notices")
    triggers = [tab.select, picture.input, labels.submit, button.click]
    gr.on(triggers, partial(_chart, library), [picture, labels], [chart, notices], api_name="classify", **_DIRECT)


def _chart(library: Library, picture: Picture | None, labels: str | None) -> tuple[dict[str, float], str]:
    answer = _or_notice(
        lambda: library.classify(ClassifyRequest(labels=list(lines(labels or "")), **(picture or {}))),
        partial(ClassifyAnswer, guesses=[]),
    )
    return {guess.label: guess.score for guess in answer.guesses}, render("notices", notices=answer.notices)


def _or_notice(ask: Callable[[], Answer], empty: Callable[..., Answer]) -> Answer:
    """The answer, or an empty one that says what was wrong. Gradio's error pop-up would read that as HTML."""
    try:
        return ask()
    except UserError as error:
        return empty(notices=[str(error)])
    except ValidationError as error:
        return empty(notices=[refusal(error.errors())])


def _short(model: str) -> str:
    """Every run's folder is called `model`, so that name alone would tell nothing."""
    return "/".join(PurePath(model).parts[-2:])
