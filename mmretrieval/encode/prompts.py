"""Labels and templates to one vector a class."""

import re
from collections.abc import Sequence

import numpy as np

from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError

DEFAULT_TEMPLATE = "a photo of a {}."
MAX_PROMPTS = 2_000_000

_SLOT = re.compile(r"\{c?\}")
_WHOLE_PROMPT = re.compile(r"^(a|an|the|this) |^(\S+\s+){4}|[.!?。]$", re.IGNORECASE)


def encode_labels(model: Model, labels: Sequence[str], templates: Sequence[str] | None = None) -> np.ndarray:
    """Unit vectors [labels, dimension], each the mean of a label's prompts."""
    means = model.encode_texts(make_prompts(labels, templates)).reshape(len(labels), -1, model.dimension).mean(axis=1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def make_prompts(labels: Sequence[str], templates: Sequence[str] | None) -> list[str]:
    """Each label in each template, label by label."""
    if isinstance(labels, str) or isinstance(templates, str):
        raise TypeError("Labels and templates are lists of strings, not one string.")
    if len(set(labels)) < 2 or not all(label.strip() for label in labels):
        raise UserError("Classifying needs at least two labels, none of them blank, such as cat,dog.")
    templates = templates or [default_template(labels)]
    if len(labels) * len(templates) > MAX_PROMPTS:
        raise UserError(f"The labels and templates make more than {MAX_PROMPTS:,} prompts; use fewer templates.")
    return [fill(template, label) for label in labels for template in templates]


def default_template(labels: Sequence[str]) -> str:
    """No template if most labels are whole prompts already. One choice serves all, so that none is favoured."""
    whole = sum(bool(_WHOLE_PROMPT.search(label)) for label in labels)
    return "{}" if 2 * whole > len(labels) else DEFAULT_TEMPLATE


def fill(template: str, label: str) -> str:
    """Puts the label where `{}` or `{c}` stands. Other braces, in either, stay as they are."""
    if not _SLOT.search(template):
        raise UserError(f"The template {template!r} has no place for the label; mark that place with {{}} or {{c}}.")
    return _SLOT.sub(lambda _: label, template)
