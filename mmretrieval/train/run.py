"""Training a model, from a recipe and a source to a run's folder."""

import importlib.util
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmretrieval.data.sources import Source
from mmretrieval.errors import UserError
from mmretrieval.files import StrPath
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.models.additions import Additions
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.loop import Loop, Recorder
from mmretrieval.train.memory import reuse_freed_memory
from mmretrieval.train.plan import Plan
from mmretrieval.train.recipe import TRIPLET_SETTINGS, Recipe, load_recipe
from mmretrieval.train.report import write_report
from mmretrieval.train.setup import Setup
from mmretrieval.train.team import join_team
from mmretrieval.train.validation import ZeroShot, best_of


@dataclass(frozen=True)
class TrainReport:
    model: Path
    report: Path
    steps: int
    best_step: int
    """The step of the saved model. 0 if none beat the start."""
    answers_text: bool
    before: dict[str, float]
    after: dict[str, float]
    skipped: dict[str, str]


def train_model(
    train_data: Source,
    out: StrPath,
    *,
    recipe: Recipe | StrPath | None = None,
    val_data: Source | None = None,
    zeroshot: ZeroShot | None = None,
    device: str | None = None,
    **overrides: Any,
) -> TrainReport:
    """Trains, or resumes the same run, and leaves the best model in `out/model`.

    `overrides` are keys of the recipe, such as `model="fast"` or `lr=1e-5`. With no `val_data`, a part of
    `train_data` is held out. Under `torchrun`, every process calls this.
    """
    recipe, folder = load_recipe(recipe, **overrides), RunFolder(out)
    if recipe.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("TensorBoard is not installed; run pip install tensorboard, or train without it.")
    with join_team(device) as team:
        plan = Plan.make(recipe, team, train_data, val_data, zeroshot)
        recipe = plan.recipe
        if recipe.loss != "triplet" and (idle := [key for key in sorted(TRIPLET_SETTINGS) if overrides.get(key)]):
            raise UserError(f"Only the triplet loss has a {idle[0]}; add --loss triplet, or leave it out.")
        pretrained = None if recipe.from_scratch else find_checkpoint(recipe.model or DEFAULT_MODEL)
        settings = plan.settings | {"starting_model": pretrained and pretrained.fingerprint[:12]}
        folder.check(settings)
        with folder.claim(settings) if team.is_leader else nullcontext():
            _train(plan, pretrained or Checkpoint("a new model", folder.start), folder)
        team.wait()
    if not folder.model.exists():
        raise UserError(f"The run in {folder.path} has ended, and its model is gone; train again in a new folder.")
    verdicts = folder.verdicts()
    best = best_of(verdicts)
    answers_text, scores = Additions.read(folder.model).answers_text, (verdicts[0].scores, best.scores)
    return TrainReport(folder.model, folder.report, plan.steps, best.step, answers_text, *scores, folder.skipped())


def _train(plan: Plan, start: Checkpoint, folder: RunFolder) -> None:
    recipe, leading = plan.recipe, plan.team.is_leader
    judged = [verdict.step for verdict in folder.verdicts()]
    if recipe.from_scratch and leading and not judged:
        from mmretrieval.train.scratch import save_new_model

        save_new_model(recipe, folder.start)
    plan.team.wait()
    if plan.steps not in judged:
        reuse_freed_memory()
        recording = _tensorboard(folder) if recipe.tensorboard and leading else nullcontext(lambda *_: None)
        with recording as record, closing(Setup(plan, start, folder.memo(plan.team.rank))) as setup:
            Loop(setup, folder, record).run(skip=judged)
        plan.team.wait()
    if leading:
        write_report(folder, plan, start.name)
        folder.drop_working_files()


@contextmanager
def _tensorboard(folder: RunFolder) -> Iterator[Recorder]:
    from torch.utils.tensorboard import SummaryWriter

    def record(step: int, figures: dict[str, Any]) -> None:
        for name, value in figures.items():
            if value is not None:
                writer.add_scalar(name.replace("@", "_at_"), value, step)

    with SummaryWriter(str(folder.path / "tensorboard")) as writer:
        yield record
