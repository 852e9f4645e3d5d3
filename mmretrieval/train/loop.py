"""The training loop: steps, checkpoints and validations."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import closing
from itertools import islice
from typing import Any

from mmretrieval.data.parallel import map_readable
from mmretrieval.errors import UserError
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.progress import progress
from mmretrieval.train.examples import Example, Loader
from mmretrieval.train.folder import Progress, RunFolder
from mmretrieval.train.interrupts import deferred_signals
from mmretrieval.train.plan import Plan
from mmretrieval.train.report import write_report
from mmretrieval.train.step import Learner, learning_rate
from mmretrieval.train.tuning import blend_into
from mmretrieval.train.validation import Validation, best_of

log = logging.getLogger(__name__)

MAX_FAILURES = 5
_PROBE_SIZE = 16

Recorder = Callable[[int, dict[str, Any]], None]
"""Is told a step's number and its figures or scores."""


class Loop:
    def __init__(self, plan: Plan, start: Checkpoint, folder: RunFolder, record: Recorder) -> None:
        self.plan, self.start, self.folder, self.record = plan, start, folder, record
        self.team, self.skips = plan.team, plan.stream.skips
        loader = Loader(load_for_training(start), plan.recipe)
        self.learner = Learner(loader.encoder, plan.recipe, self.team, _probe(loader, plan.validation))
        self.progress = self._resume()
        self.position = self.progress.positions[self.team.rank] if self.progress.positions else None
        self.examples = loader.examples(plan.stream, self.position, held_out=plan.validation.digests())

    def run(self, skip: Collection[int]) -> None:
        """Trains up to each validation, but for those of the steps in `skip`, which an earlier process has made.

        A checkpoint comes before each validation, so that one which is cut short is repeated on the same weights.
        """
        plan = self.plan
        self._tell(
            f"Training on {plan.stream.size:,} pictures, {plan.samples_a_step:,} a step, up to step {plan.steps:,}; "
            f"validating on {len(plan.validation.samples):,}."
        )
        with closing(self.examples):
            for step in plan.validation_steps:
                if step not in skip:
                    self._train_until(step)
                    self._validate()

    def _train_until(self, last: int) -> None:
        steps, saved_at = self.plan.steps, time.monotonic()
        ahead = range(self.progress.step + 1, last + 1)
        hidden = not self.team.is_leader
        bar = progress("Training", ahead, total=steps, unit="steps", initial=self.progress.step, disable=hidden)
        with deferred_signals() as signals, bar:
            for step in bar:
                bar.set_postfix(loss=self._step(step)["loss"], refresh=False)
                overdue = time.monotonic() - saved_at >= 60 * self.plan.recipe.save_minutes
                # One rank's signal or clock decides for all.
                stop, due = map(max, zip(*self.team.share([max(signals, default=0), int(overdue)]), strict=True))
                if stop or due or step == last:
                    self._save()
                    saved_at = time.monotonic()
                if stop:
                    signals.append(stop)
                    self._tell(f"Saved step {step:,} of {steps:,}. The same command resumes.")
                    break

    def _step(self, step: int) -> dict[str, Any]:
        plan, began = self.plan, time.perf_counter()
        examples, positions = zip(*islice(self.examples, plan.recipe.batch_size), strict=True)
        waited, lr = time.perf_counter() - began, learning_rate(step, plan.steps, plan.recipe)
        figures = self.learner.step(examples, step, lr)
        seconds = time.perf_counter() - began
        figures |= {"lr": lr, "samples_per_s": plan.samples_a_step / seconds, "data_wait": waited / seconds}
        if self.team.is_leader:
            self.folder.append_metrics({"step": step, **figures})
            self.record(step, figures)
        self.progress.step, self.position = step, positions[-1]
        self.progress.failures = self.progress.failures + 1 if figures.get("skipped") else 0
        if self.progress.failures >= MAX_FAILURES:
            raise self._divergence(f"The loss or its gradients were not finite in {MAX_FAILURES} steps in a row")
        return figures

    def _validate(self) -> None:
        """Judges the very model that would be saved: a fresh copy of the start, blended with the tuned weights."""
        step, tuned = self.progress.step, self.learner.tuned_encoder()
        if self.team.is_leader:
            candidate = self.start.load()
            if step:
                blend_into(candidate, tuned, self.plan.recipe.blend)
            verdict = self.plan.validation.judge(candidate.to(self.team.device), step)
            is_best = best_of([*self.folder.verdicts(), verdict]) is verdict
            if is_best:
                self.folder.save_model(candidate.cpu())
            self.folder.add_verdict(verdict)
            self.folder.add_skipped(self.skips.reasons)
            self.record(step, verdict.scores)
            write_report(self.folder, self.plan, self.start.name)
            self._tell(f"Step {step:,}: {verdict}" + (" Saved." if is_best and step else ""))
        self.team.wait()

    def _save(self) -> None:
        self.progress.positions = self.team.share(self.position)
        tensors = self.learner.state()
        if any(self.team.share(int(not all(tensor.isfinite().all() for tensor in tensors.values())))):
            raise self._divergence("The weights are no longer finite")
        if self.team.is_leader:
            self.folder.save_checkpoint(self.progress, tensors)
            self.folder.add_skipped(self.skips.reasons)
        self.team.wait()  # `torchrun` kills the leader as soon as another rank ends.

    def _resume(self) -> Progress:
        reached, tensors = self.folder.load_checkpoint() or (Progress(), {})
        if len(set(self.team.share(reached.step))) > 1:
            raise UserError(f"The machines see different files in {self.folder.path}; put it on a disk that all share.")
        if tensors:
            self.learner.restore(tensors)
            self._tell(f"Resuming after step {reached.step:,} of {self.plan.steps:,}.")
        if self.team.is_leader:
            self.folder.rewind_metrics(reached.step)
        return reached

    def _divergence(self, symptom: str) -> UserError:
        remedy = "a lower --lr" + (" or --precision fp32" if self.learner.half else "")
        return UserError(
            f"{symptom}, so training stopped with the best model so far in {self.folder.model}; "
            f"try {remedy} in a new folder."
        )

    def _tell(self, message: str) -> None:
        if self.team.is_leader:
            log.info("%s", message)


def load_for_training(start: Checkpoint) -> DualEncoder:
    encoder: Any = start.load()
    if start.library != "open_clip":
        return encoder
    from mmretrieval.train.lean_clip import LeanClip

    return LeanClip(encoder) if LeanClip.suits(encoder) else encoder


def _probe(loader: Loader, validation: Validation) -> list[Example]:
    """A few examples that are the same on every rank and in every process that resumes."""
    loaded = map_readable(lambda sample: loader.load(sample, "probe"), validation.samples, validation.skips)
    if probe := [example for _, example in islice(loaded, _PROBE_SIZE)]:
        return probe
    raise UserError("None of the validation pictures could be read; check the files named above.")
