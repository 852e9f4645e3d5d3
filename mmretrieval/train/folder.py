"""A run's folder. Every file in it is replaced whole or only appended to, so a kill at any moment loses no state."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from mmretrieval.cache import read_json
from mmretrieval.errors import UserError, on_full_disk, reason
from mmretrieval.files import StrPath, absolute, remove, staged
from mmretrieval.train.candidates import Candidate
from mmretrieval.train.judges import Verdict
from mmretrieval.train.stream import Position
from mmretrieval.train.watch import Watch

FORMAT_VERSION = 1


@dataclass
class Progress:
    """How far a run has come. With the learner's state, it is a checkpoint."""

    step: int = 0
    positions: list[Position] = field(default_factory=list)
    """Of each rank's stream."""
    neighbours: list[list[int]] = field(default_factory=list)
    """From the last offline mining."""
    watch: Watch = field(default_factory=Watch)


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = absolute(path)
        self.model = self.path / "model"
        self.start = self.path / "start"
        """The untrained model of a run from scratch."""
        self.report = self.path / "report.html"
        self._settings = self.path / "run.json"
        self._metrics = self.path / "metrics.jsonl"
        self._validations = self.path / "validations.json"
        self._skipped = self.path / "skipped.json"
        self._checkpoint = self.path / "checkpoint.safetensors"
        self._memos = self.path / "frozen"

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but a run with these settings. Writes nothing."""
        used = self.path.exists() and (not self.path.is_dir() or any(self.path.glob("[!.]*")))
        if not used:
            return
        stored = _read(self._settings, None)
        if not isinstance(stored, dict) or "format_version" not in stored:
            raise UserError(f"{self.path} is not empty; choose a new folder, so that nothing is overwritten.")
        if self._is_blank():
            return
        for key, value in {"format_version": FORMAT_VERSION, **settings}.items():
            if stored.get(key) != value:
                raise UserError(
                    f"{self.path} holds a different run, whose {key} is {stored.get(key)} and not {value}; "
                    "repeat that run's command to resume it, or choose a new folder."
                )

    @contextmanager
    def claim(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Makes this process the folder's only writer."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self.path}; let it finish, or stop it first.") from None
        with held:
            self.check(settings)
            for draft in self.path.glob(".*.partial"):
                remove(draft)
            if self._is_blank():
                remove(self.model)
                self.drop_working_files()
                _write(self._settings, {"format_version": FORMAT_VERSION, **settings})
            with on_full_disk(self._no_room):
                yield

    def metrics(self) -> list[dict[str, Any]]:
        """A kill may have cut the last line short."""
        text = self._metrics.read_text() if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def append_metrics(self, figures: Mapping[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(figures) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drops the steps after a checkpoint, which are about to be taken again."""
        with staged(self._metrics) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= step))

    def verdicts(self) -> list[Verdict]:
        return [Verdict(**fields) for fields in _read(self._validations, [])]

    def add_verdict(self, verdict: Verdict) -> None:
        _write(self._validations, [asdict(each) for each in (*self.verdicts(), verdict)])

    def skipped(self) -> dict[str, str]:
        return _read(self._skipped, {})

    def add_skipped(self, reasons: Mapping[str, str]) -> None:
        if reasons:
            _write(self._skipped, self.skipped() | dict(reasons))

    def save_model(self, candidate: Candidate) -> None:
        """A kill between the two renames leaves no model, and never a mixture. Resuming saves it again."""
        with staged(self.model) as draft:
            candidate.encoder.cpu().save(draft)
            candidate.additions.write(draft)
            if self.model.exists():
                self.model.rename(self.path / ".model.partial")
        remove(self.path / ".model.partial")

    def memo(self, rank: int) -> Path:
        self._memos.mkdir(exist_ok=True)
        return self._memos / f"{rank}.sqlite"

    def save_checkpoint(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        header = {"format_version": str(FORMAT_VERSION), "progress": json.dumps(asdict(progress))}
        with staged(self._checkpoint) as draft:
            safetensors.torch.save_file(tensors, draft, header)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())  # A machine that loses power must not find the new name on an empty file.

    def load_checkpoint(self) -> tuple[Progress, dict[str, Tensor]] | None:
        if not self._checkpoint.exists():
            return None
        try:
            with safetensors.safe_open(self._checkpoint, "pt") as file:
                fields = json.loads(file.metadata()["progress"])
            progress = Progress(**fields | {"watch": Watch(**fields["watch"])})
            return progress, safetensors.torch.load_file(self._checkpoint)
        except safetensors.SafetensorError as error:
            raise UserError(
                f"{self._checkpoint} is damaged ({reason(error)}); delete it to train from the first step."
            ) from error

    def drop_working_files(self) -> None:
        remove(self._checkpoint)
        remove(self.start)
        remove(self._memos)

    def _no_room(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot finish writing the run {self.path} ({reason(error)}); "
            "make room on its disk, and run the command again to resume."
        )

    def _is_blank(self) -> bool:
        """Whether no run got as far as its first validation here. One that failed to start has no claim."""
        return not self._validations.exists() and not self.metrics()


def _read(file: Path, default: Any) -> Any:
    try:
        return read_json(file) if file.exists() else default
    except ValueError as error:
        raise UserError(f"{file} is damaged ({reason(error)}); restore it, or choose a new folder.") from error


def _write(file: Path, value: object) -> None:
    with staged(file) as draft:
        draft.write_text(json.dumps(value, indent=1))
