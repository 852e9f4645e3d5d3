"""rclip, from an environment of its own, set up with the same weights as `fast`."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import torch
from timing import Cost, process_cost

from mmretrieval.models.names import find_checkpoint

_MODEL_FOLDER = "ViT-B-32-256-datacomp_s34b_b86k"  # Where rclip 3.3 looks for its towers.
_LAUNCHER = "import rclip.utils.preprocess as p; p.IMAGE_SIZE = 224; from rclip.main import main; main()"

_RESCAN = "import os; from rclip.main import init_rclip; init_rclip(os.getcwd(), 8)"


class _TextTower(torch.nn.Module):
    def __init__(self, clip: torch.nn.Module) -> None:
        super().__init__()
        self.clip = clip

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.clip.encode_text(tokens)


def export_towers(folder: Path) -> Path:
    """Writes `fast` as float32 ONNX, in rclip's layout. Returns the picture tower's file."""
    towers = folder / _MODEL_FOLDER
    if not (towers / "textual.onnx").exists():
        towers.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer").mkdir(exist_ok=True)
        shutil.copy(open_clip.tokenizer.default_bpe(), folder / "tokenizer")
        clip = find_checkpoint("fast").load().network
        for name, tower, example in (
            ("visual", clip.visual, torch.zeros(2, 3, 224, 224)),
            ("textual", _TextTower(clip).eval(), open_clip.tokenize(["a", "b"])),
        ):
            batched = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
            torch.onnx.export(tower, (example,), towers / f"{name}.onnx", dynamo=False, **batched)
    return towers / "visual.onnx"


class Rclip:
    def __init__(self, python: Path, folder: Path) -> None:
        export_towers(folder)
        os.environ["RCLIP_DATADIR"] = str(folder)
        self._command = [python.absolute(), "-c", _LAUNCHER]
        self._database = folder / "db.sqlite3"

    def index(self, photos: Path) -> Cost:
        """rclip has no command that only indexes, so this includes one search."""
        self._database.unlink(missing_ok=True)
        return process_cost([*self._command, "a dog"], cwd=photos)

    def hold(self, folder: Path, vectors: np.ndarray) -> None:
        """Replaces what rclip has indexed with these vectors, as if they were of pictures in the folder."""
        self.index(folder)
        rows = ((str(folder / f"{row}.jpg"), vector.tobytes()) for row, vector in enumerate(vectors))
        with closing(sqlite3.connect(self._database)) as db, db:
            db.executemany("INSERT INTO images (filepath, modified_at, size, vector) VALUES (?, 0, 0, ?)", rows)

    def hold_files(self, files: list[Path], vectors: np.ndarray) -> None:
        """Replaces what rclip has indexed with these files, as if it had found these vectors for them."""
        self._database.unlink(missing_ok=True)
        with TemporaryDirectory() as empty:
            self.rescan(Path(empty))
        rows = (
            (str(file), file.stat().st_mtime, file.stat().st_size, vector.tobytes())
            for file, vector in zip(files, vectors, strict=True)
        )
        with closing(sqlite3.connect(self._database)) as db, db:
            db.executemany("INSERT INTO images (filepath, modified_at, size, vector) VALUES (?, ?, ?, ?)", rows)

    def rescan(self, folder: Path) -> Cost:
        """What rclip's command does before it searches."""
        return process_cost([*self._command[:2], _RESCAN], cwd=folder)

    def search(self, folder: Path, text: str) -> Cost:
        """In rclip's quickest mode, which skips looking for new pictures."""
        return process_cost([*self._command, "--no-indexing", text], cwd=folder)
