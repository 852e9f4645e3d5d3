"""The training loop: steps, checkpoints and validations."""

import logging
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from mmretrieval.errors import UserError
from mmretrieval.progress import progress
from mmretrieval.train.folder import Progress, RunFolder
from mmretrieval.train.identities import IdentityStream
from mmretrieval.train.interrupts import deferred_signals
from mmretrieval.train.pairs import Batch
from mmretrieval.train.report import headline, write_report
from mmretrieval.train.setup import Setup
from mmretrieval.train.step import learning_rate
from mmretrieval.train.stream import Position
from mmretrieval.train.validation import best_of
from mmretrieval.train.watch import against_overflow

log = logging.getLogger(__name__)

_SHOWN = {"loss": "loss", "active_triplets": "active", "spread": "spread"}

Recorder = Callable[[int, dict[str, Any]], None]
"""Is told a step's number and its figures or scores."""


class Loop:
    def __init__(self, setup: Setup, folder: RunFolder, record: Recorder) -> None:
        self.setup, self.folder, self.record = setup, folder, record
        self.plan, self.learner, self.team = setup.plan, setup.learner, setup.plan.team
        self.progress = self._resume()
        self.position = self.progress.positions[self.team.rank] if self.progress.positions else None

    def run(self, skip: Collection[int]) -> None:
        """Trains up to each validation, but for those of the steps in `skip`, which an earlier process has made.

        A checkpoint comes before each validation, so that one which is cut short is repeated on the same weights.
        """
        plan = self.plan
        self._tell(
            f"Training on {plan.stream.size:,} samples, paired by {plan.recipe.pairs} under the {plan.recipe.loss} "
            f"loss, {plan.samples_a_step:,} a step, up to step {plan.steps:,}; "
            f"validating on {len(plan.validation.samples):,}."
        )
        with closing(self._batches()) as batches:
            for step in plan.validation_steps:
                if step not in skip:
                    self._train_until(step, batches)
                    self._validate()

    def _batches(self) -> Generator[tuple[list[Batch], Position], None, None]:
        """Each step's, from here on. They come in stretches, between which offline mining changes the stream."""
        stream, every = self.plan.stream, self.plan.mine_every
        while True:
            if every and self.progress.step and self.progress.step % every == 0:
                self.progress.neighbours = self.setup.confusable_identities()
            if isinstance(stream, IdentityStream):
                stream = replace(stream, neighbours=self.progress.neighbours)
            with closing(self.setup.feed.steps(stream, self.position, self.learner.micro_batch)) as steps:
                yield from islice(steps, every - self.progress.step % every if every else None)

    def _train_until(self, last: int, batches: Iterator[tuple[list[Batch], Position]]) -> None:
        if last and not self.progress.step:
            self.progress.neighbours = self.setup.start_from_survey()
        steps, saved_at = self.plan.steps, time.monotonic()
        ahead = range(self.progress.step + 1, last + 1)
        hidden = not self.team.is_leader
        bar = progress("Training", ahead, total=steps, unit="steps", initial=self.progress.step, disable=hidden)
        with deferred_signals() as signals, bar:
            for step in bar:
                figures = self._step(step, batches)
                bar.set_postfix({short: figures[name] for name, short in _SHOWN.items() if name in figures}, False)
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

    def _step(self, step: int, batches: Iterator[tuple[list[Batch], Position]]) -> dict[str, Any]:
        plan, began = self.plan, time.perf_counter()
        chunks, position = next(batches)
        waited, lr = time.perf_counter() - began, learning_rate(step, plan.steps, plan.recipe)
        figures = self.learner.step(chunks, step, lr)
        seconds = time.perf_counter() - began
        figures |= {"lr": lr, "samples_per_s": plan.samples_a_step / seconds, "data_wait": waited / seconds}
        if self.team.is_leader:
            self.folder.append_metrics({"step": step, **figures})
            self.record(step, figures)
        self.progress.step, self.position = step, position
        if trouble := self.progress.watch.trouble(figures, plan.recipe):
            raise self._failure(*trouble)
        return figures

    def _validate(self) -> None:
        """Judges the very model that would be saved."""
        step = self.progress.step
        if candidate := self.setup.candidate(tuned=step > 0):
            verdict = self.plan.validation.judge(candidate.model, step)
            is_best = best_of([*self.folder.verdicts(), verdict]) is verdict
            if is_best:
                self.folder.save_model(candidate.adding(threshold=verdict.threshold))
            self.folder.add_verdict(verdict)
            self.folder.add_skipped(self.plan.stream.skips.reasons)
            self.record(step, verdict.scores)
            write_report(self.folder, self.plan, self.setup.start.name)
            self._tell(f"Step {step:,}: {headline(verdict.scores)}." + (" Saved." if is_best and step else ""))
        self.team.wait()

    def _save(self) -> None:
        self.progress.positions = self.team.share(self.position)
        tensors = self.learner.state()
        if any(self.team.share(int(not all(tensor.isfinite().all() for tensor in tensors.values())))):
            raise self._failure("The weights are no longer finite", against_overflow(self.plan.recipe))
        if self.team.is_leader:
            self.folder.save_checkpoint(self.progress, tensors)
            self.folder.add_skipped(self.plan.stream.skips.reasons)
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

    def _failure(self, symptom: str, remedy: str) -> UserError:
        return UserError(
            f"{symptom}, so training stopped with the best model so far in {self.folder.model}; "
            f"try {remedy} in a new folder."
        )

    def _tell(self, message: str) -> None:
        if self.team.is_leader:
            log.info("%s", message)
