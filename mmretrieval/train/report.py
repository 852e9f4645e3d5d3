"""report.html: one page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

import jinja2

from mmretrieval.data.parallel import batched
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.errors import UnreadableError
from mmretrieval.files import staged
from mmretrieval.models.additions import Additions
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.plan import Plan
from mmretrieval.train.validation import best_of

SCORE_NAMES = {
    "map@r": "MAP@R",
    "precision@1": "Precision@1",
    **{f"recall@{k}": f"Recall@{k}" for k in (5, 10)},
    "triplet_accuracy": "Good above bad",
    **{f"image_retrieval_recall@{k}": f"Text to picture, recall@{k}" for k in (1, 5, 10)},
    **{f"text_retrieval_recall@{k}": f"Picture to text, recall@{k}" for k in (1, 5, 10)},
    "acc1": "Zero-shot accuracy",
    "acc5": "Zero-shot top-5 accuracy",
}
_STEP_CURVES = {
    "loss": "Loss",
    "active_triplets": "Share of active triplets",
    "spread": "Spread of the vectors",
    "lr": "Learning rate",
    "samples_per_s": "Samples a second",
}
_MAIN_SCORES = (
    "map@r",
    "precision@1",
    "triplet_accuracy",
    "image_retrieval_recall@1",
    "text_retrieval_recall@1",
    "acc1",
)
_MAX_POINTS = 300
_THUMBNAIL = 160


@dataclass(frozen=True)
class Curve:
    title: str
    points: list[tuple[float, float]]
    """Step and value."""
    low: float
    high: float
    is_score: bool


def headline(scores: Mapping[str, float]) -> str:
    return "; ".join(f"{SCORE_NAMES[key]} {scores[key]:.1%}" for key in _MAIN_SCORES if key in scores)


def write_report(folder: RunFolder, plan: Plan, model_name: str) -> None:
    verdicts, metrics = folder.verdicts(), folder.metrics()
    scores = [{"step": verdict.step, **verdict.scores} for verdict in verdicts]
    curves = [_curve(SCORE_NAMES[key], scores, key, is_score=True) for key in _MAIN_SCORES]
    curves += [_curve(title, metrics, key, is_score=False) for key, title in _STEP_CURVES.items()]
    samples = {sample.path: sample for sample in plan.validation.samples}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html.jinja").render(
        plan=plan,
        model_name=model_name,
        reached=verdicts[-1].step,
        before=verdicts[0],
        after=best_of(verdicts),
        saved=Additions.read(folder.model),
        score_names=SCORE_NAMES,
        curves=list(filter(None, curves)),
        thumbnail=cache(lambda path: _thumbnail(samples.get(path) or path)),
        skipped_steps=sum("skipped" in line for line in metrics),
        skipped=list(folder.skipped().items()),
        named=Skips.NAMED,
    )
    with staged(folder.report) as draft:
        draft.write_text(page, "utf-8", "replace")


def _curve(title: str, lines: Sequence[Mapping[str, Any]], key: str, *, is_score: bool) -> Curve | None:
    """A long run's steps are averaged in groups."""
    known = [line for line in lines if line.get(key) is not None]
    if not known:
        return None
    groups = batched(known, -(-len(known) // _MAX_POINTS))
    points = [(group[-1]["step"], fmean(line[key] for line in group)) for group in groups]
    values = [value for _, value in points]
    return Curve(title, points, min(values) if is_score else 0, max(values), is_score)


def _thumbnail(sample: Sample | str) -> str:
    try:
        picture = read_picture(sample, at_least=_THUMBNAIL)
    except UnreadableError:  # It was readable at the validation. Its loss since is no reason to stop a run.
        return "data:,"
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
