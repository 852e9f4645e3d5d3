"""The tab to search in. The page's address holds the query, and the server holds nothing."""

from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any

import gradio as gr
from pydantic import Field

from mmretrieval.web.components import DIRECT, control, markup, noting_mistakes, render
from mmretrieval.web.library import Libraries, Library
from mmretrieval.web.messages import MAX_RESULTS, Health, Result, SearchRequest, Text
from mmretrieval.web.tabs.picture import Picture

PAGE_SIZE = 30


class Query(Picture):
    """The form's fields, named as in the address."""

    q: Text = ""
    avoid: Text = ""
    folder: Text | None = None
    since: date | None = None
    until: date | None = None
    tag: Text | None = None
    pages: int = Field(default=1, ge=1)

    @property
    def is_search(self) -> bool:
        """Otherwise the page lists the library."""
        return bool(self.q) or self.has_picture

    @property
    def is_filtered(self) -> bool:
        return any((self.folder, self.since, self.until, self.tag))

    @property
    def marked_as(self) -> str | int | None:
        """What its marks are filed under. An upload is not kept, so it has none."""
        return self.q or self.like


@dataclass
class Side:
    """One index's answer."""

    health: Health
    hits: list[Result] = field(default_factory=list)
    more: bool = False
    notices: list[str] = field(default_factory=list)
    marks: dict[int, bool] = field(default_factory=dict)
    marked: list[int] = field(default_factory=list)
    """Each marked picture once, where `marks` has all of its copies."""
    examples: list[str] = field(default_factory=list)


def search_tab(libraries: Libraries, *, read_only: bool) -> None:
    with gr.Tab("Search", id="search"):
        form = control("search", elem_id="search")
        results = markup(scripts=["grid"], elem_id="results")
    form.submit(partial(_results, libraries, read_only), form, results, api_name="search", **DIRECT)


def _results(libraries: Libraries, read_only: bool, fields: dict[str, Any] | None) -> str:
    mistakes: list[str] = []
    with noting_mistakes(mistakes):
        query = Query.model_validate(fields or {})
        sides = [_side(query, library, libraries) for library in libraries]
        marked_as = None if read_only or len(sides) > 1 else query.marked_as
        moves = _moves(sides[0].hits, sides[1].hits) if len(sides) > 1 and query.is_search else {}
        return render("results", query=query, sides=sides, marked_as=marked_as, moves=moves)
    return render("notices", notices=mistakes)


def _side(query: Query, library: Library, libraries: Libraries) -> Side:
    side, count, alone = Side(library.health()), query.pages * PAGE_SIZE, len(libraries) == 1
    with noting_mistakes(side.notices):
        request = SearchRequest(
            text=query.q,
            avoid=[term.strip() for term in query.avoid.split(",") if term.strip()],
            tags=[query.tag] if query.tag else [],
            marks=alone,  # Side by side, they would hide what the models do.
            top=min(count + 1, MAX_RESULTS),  # One more than is shown tells whether there are more.
            **query.model_dump(include={"folder", "since", "until"}),
            **query.fields_for(library),
        )
        answer = library.search(request, libraries.named(query.index)) if query.is_search else library.browse(request)
        side.hits, side.more, side.notices = answer.hits[:count], len(answer.hits) > count, answer.notices
        if alone and query.marked_as is not None:
            side.marks = library.marks(query.marked_as)
            side.marked = library.without_copies(side.marks)
        if not query.is_search and not side.health.answers_text:
            side.notices.append("This model compares pictures only; drop one, or click one and ask for more like it.")
        elif not query.is_search and request.avoid:
            side.notices.append("Nothing is avoided yet, because that needs a search; give a text or a picture.")
        if not query.is_search and library is libraries.first:
            side.examples = library.examples()
    return side


def _moves(before: list[Result], after: list[Result]) -> dict[int, int | None]:
    """For each id in `after`, the places that its picture has risen by, or None if it is not in `before`."""
    places = {hit.path: place for place, hit in enumerate(before)}
    return {hit.id: places[hit.path] - place if hit.path in places else None for place, hit in enumerate(after)}
