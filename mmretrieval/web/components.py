"""The parts of the page that Gradio does not have. Their markup, scripts and styles are in `assets/`.

Gradio's own Image and Gallery copy every upload and every result into a folder that nothing empties.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
import jinja2
from pydantic import ValidationError

from mmretrieval.errors import UserError
from mmretrieval.web.messages import MAX_REQUEST_BYTES, MAX_TEXT_LENGTH, legible, refusal

ASSETS = Path(__file__).with_name("assets")

DIRECT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}
"""Takes a listener past Gradio's queue, which polls, and which lets it serve one client at a time."""

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(largest_upload=MAX_REQUEST_BYTES, longest_text=MAX_TEXT_LENGTH)


def render(template: str, **values: Any) -> str:
    """HTML in which every value is text. Gradio's own templates would run a `${...}` in a caption as a script."""
    return legible(_templates.get_template(f"{template}.html").render(values))


def markup(html: str = "", *, scripts: Sequence[str] = (), **options: Any) -> gr.HTML:
    """A component that shows the HTML that is its value. Its scripts share one scope."""
    code = "\n".join((ASSETS / f"{script}.js").read_text(encoding="utf-8") for script in scripts)
    return gr.HTML(html, js_on_load=code or None, apply_default_css=False, **options)


def control(name: str, **options: Any) -> gr.HTML:
    """An input, made of the template and the script of this name. The script sets its value."""
    component = markup(scripts=["post", "picture_box", name], html_template=render(name), **options)
    component.value = None
    return component


@contextmanager
def noting_mistakes(notices: list[str]) -> Iterator[None]:
    """Turns a user's mistake into a notice. Gradio's error pop-up would read it as HTML."""
    try:
        yield
    except UserError as error:
        notices.append(str(error))
    except ValidationError as error:
        notices.append(refusal(error.errors()))
