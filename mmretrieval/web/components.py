"""The parts of the page that Gradio does not have. Their markup, scripts and styles are in `assets/`.

Gradio's own Image and Gallery copy every upload and every result into a folder that nothing empties.
"""

from pathlib import Path
from typing import Any

import gradio as gr
import jinja2

from mmretrieval.web.messages import MAX_REQUEST_BYTES

ASSETS = Path(__file__).with_name("assets")

Picture = dict[str, Any]
"""The picture fields of a request: `like` for an indexed picture, or `vector` for one that the user gave."""

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)


def render(template: str, **values: Any) -> str:
    """HTML in which every value is text. Gradio's own templates would run a `${...}` in a caption as a script."""
    return _templates.get_template(f"{template}.html").render(values)


def markup(html: str = "", *, script: str | None = None, **options: Any) -> gr.HTML:
    """A component that shows the HTML that is its value."""
    code = script and (ASSETS / f"{script}.js").read_text(encoding="utf-8")
    return gr.HTML(html, js_on_load=code, apply_default_css=False, **options)


def picture_box(hint: str, value: Picture | None = None, **options: Any) -> gr.HTML:
    """Takes a picture that is chosen, dropped or pasted. Its value is a `Picture`, and it fires `input`."""
    largest = MAX_REQUEST_BYTES * 3 // 4  # What is left of the limit after base64.
    box = markup(script="picture_box", html_template=render("picture_box", hint=hint, largest=largest), **options)
    box.value = value
    return box
