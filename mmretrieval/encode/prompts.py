"""Labels and templates to one vector a class."""

import re
from collections.abc import Sequence

import numpy as np

from mmretrieval.data.parallel import batched
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError

DEFAULT_TEMPLATE = "a photo of a {}."
MAX_PROMPTS = 2_000_000

_SLOT = re.compile(r"\{c?\}")
_NAMES_A_PICTURE = re.compile(r"\b(photo|photograph|picture|image) of\b|照片|图片", re.IGNORECASE)
_SENTENCE = re.compile(r"^(a|an|the|this) |^(\S+\s+){4}|[.!?。]$", re.IGNORECASE)
_PROMPTS_AT_ONCE = 100_000


def encode_labels(
    model: Model, labels: Sequence[str], templates: Sequence[str] | None = None, *, competing: bool = True
) -> np.ndarray:
    """Unit vectors [labels, dimension], each the mean of a label's prompts."""
    prompts, each = make_prompts(labels, templates, competing=competing), len(templates or [DEFAULT_TEMPLATE])
    parts = batched(prompts, each * max(1, _PROMPTS_AT_ONCE // each))
    means = np.concatenate([model.encode_texts(part).reshape(-1, each, model.dimension).mean(axis=1) for part in parts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def make_prompts(labels: Sequence[str], templates: Sequence[str] | None, *, competing: bool = True) -> list[str]:
    """Each label in each template, label by label. With no templates, whole prompts stay as they are.

    `competing` labels are such that one of them must win, so there must be two.
    """
    if isinstance(labels, str) or isinstance(templates, str):
        raise TypeError("Labels and templates are lists of strings, not one string.")
    if len(set(labels)) < (2 if competing else 1) or not all(label.strip() for label in labels):
        raise UserError("Classifying needs at least two labels, none of them blank, such as cat,dog.")
    if len(labels) * len(templates or [DEFAULT_TEMPLATE]) > MAX_PROMPTS:
        raise UserError(f"The labels and templates make more than {MAX_PROMPTS:,} prompts; use fewer templates.")
    if templates:
        return [fill(template, label) for label in labels for template in templates]
    # The list decides as a whole, so that no label is favoured by its wording.
    if 2 * sum(bool(_SENTENCE.search(label)) for label in labels) > len(labels):
        return list(labels)
    return [label if _NAMES_A_PICTURE.search(label) else fill(DEFAULT_TEMPLATE, label) for label in labels]


def fill(template: str, label: str) -> str:
    """Puts the label where `{}` or `{c}` stands. Other braces, in either, stay as they are."""
    if not _SLOT.search(template):
        raise UserError(f"The template {template!r} has no place for the label; mark that place with {{}} or {{c}}.")
    return _SLOT.sub(lambda _: label, template)
