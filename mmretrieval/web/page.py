"""The Gradio page: its theme and its tabs."""

import gradio as gr

from mmretrieval.web.components import markup, render
from mmretrieval.web.library import Libraries
from mmretrieval.web.tabs.classify import classify_tab
from mmretrieval.web.tabs.duplicates import duplicates_tab
from mmretrieval.web.tabs.search import search_tab


def create_theme() -> gr.themes.Base:
    """With the system's fonts, so that the page fetches none, and with greys that can be read."""
    theme = gr.themes.Base(
        primary_hue="indigo", radius_size="lg", font=["system-ui", "sans-serif"], font_mono=["monospace"]
    )
    return theme.set(
        body_text_color_subdued="*neutral_500",
        body_text_color_subdued_dark="*neutral_400",
        color_accent="*primary_500",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        input_background_fill_dark="*neutral_900",
        button_primary_background_fill="*primary_600",
        stat_background_fill="*primary_500",
    )


def create_page(libraries: Libraries, *, read_only: bool) -> gr.Blocks:
    with gr.Blocks(title="mmretrieval", analytics_enabled=False, fill_width=True) as page:
        markup(render("masthead"))
        search_tab(libraries, read_only=read_only)
        classify_tab(libraries)
        duplicates_tab(libraries.first)
        markup(render("viewer"), scripts=["viewer"])
    page.state_session_capacity = 16  # Gradio would keep 10,000 visitors' sessions, and ours hold nothing.
    return page
