"""The tab for zero-shot classification: a picture and labels in, a bar chart out."""

from functools import partial
from typing import Any

import gradio as gr

from mmretrieval.data.text import lines
from mmretrieval.web.components import DIRECT, control, markup, noting_mistakes, render
from mmretrieval.web.library import Libraries, Library
from mmretrieval.web.messages import ClassifyRequest, SearchRequest
from mmretrieval.web.tabs.picture import Picture

_FIRST_LABELS = "person\nanimal\nvehicle\nbuilding\nlandscape\nmeal\ndocument"
_SHOW_CHART = "() => document.querySelector('.chart').scrollIntoView({ block: 'nearest' })"
"""On a phone, the chart is below the screen's edge."""


def classify_tab(libraries: Libraries) -> None:
    with gr.Tab("Classify") as tab, gr.Row(elem_id="classify"):
        with gr.Column(min_width=280):
            picture = control("classify", elem_id="classify-picture")
        with gr.Column(min_width=280):
            labels = gr.Textbox(
                _FIRST_LABELS, label="Labels or whole prompts, one a line", lines=8, max_lines=16, elem_id="labels"
            )
            button = gr.Button("Classify", variant="primary", elem_id="classify-button")
            notices = markup(elem_id="classify-notices")
        # In a column of their own, two charts stay side by side when the row wraps.
        with gr.Column(scale=len(libraries), min_width=280 * len(libraries)), gr.Row():
            charts = [
                gr.Label(label=library.name, show_label=len(libraries) > 1, min_width=240, elem_classes="chart")
                for library in libraries
            ]
    classify = {"fn": partial(_charts, libraries), "inputs": [picture, labels], "outputs": [*charts, notices], **DIRECT}
    gr.on([picture.input, labels.submit, button.click], api_name="classify", **classify)
    button.click(None, js=_SHOW_CHART)
    tab.select(partial(_or_example, libraries.first), picture, picture, **DIRECT).then(**classify)


def _or_example(library: Library, picture: dict[str, Any] | None) -> dict[str, Any] | None:
    """So that the tab does not open empty, and opens with a picture that has a plain subject."""
    if picture:
        return picture
    request = SearchRequest(text=next(iter(library.examples()), ""), top=1)
    answer = library.search(request) if request.text else library.browse(request)
    return next(({"like": hit.id} for hit in answer.hits), None)


def _charts(libraries: Libraries, picture: dict[str, Any] | None, labels: str | None) -> list[Any]:
    """The probabilities by each index's model, and then the notices."""
    charts: list[dict[str, float]] = [{} for _ in libraries]
    notices: list[str] = []
    for library, chart in zip(libraries, charts, strict=True):
        with noting_mistakes(notices):
            fields = Picture.model_validate(picture or {}).fields_for(library)
            answer = library.classify(ClassifyRequest(labels=list(lines(labels or "")), **fields), libraries.first)
            chart.update({guess.label: guess.score for guess in answer.guesses})
            notices += answer.notices
    return [*charts, render("notices", notices=dict.fromkeys(notices))]
