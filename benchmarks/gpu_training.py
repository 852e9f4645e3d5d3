"""Every GPU check and timing for training, from random weights and generated shards, with no network.

The exit status is not zero if a check fails.
"""

import argparse
import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from gpu import save_random_model, save_random_siglip
from photos import make_photos
from timing import run_parts
from training import Benchmark, parser

from mmretrieval import pack, train_model
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.parallel import core_count
from mmretrieval.encode.cpu.calibration import CALIBRATION_TEXTS
from mmretrieval.train.folder import RunFolder

SHARD_PICTURES = (256, 256)
"""The size at which img2dataset stores pictures unless it is told otherwise."""
RECIPES = ("finetune", "lora", "sigmoid", "triplet-products", "triplet-faces", "simclr", "moco", "text-matching")


def make_shards(work: Path, name: str, pictures: int) -> Path:
    """Each picture has two captions of 6 to 18 words, and a class's folder."""
    photos = make_photos(example_pictures(), work / f"{name}-photos", pictures, SHARD_PICTURES)
    words, chance = [word for text in CALIBRATION_TEXTS[:20] for word in text.split()], random.Random(name)
    for number, photo in enumerate(sorted(photos.glob("*.jpg"))):
        folder = photos / str(number % 50)
        folder.mkdir(exist_ok=True)
        captions = (" ".join(chance.choices(words, k=chance.randint(6, 18))) for _ in range(2))
        photo.rename(folder / photo.name).with_suffix(".txt").write_text("\n".join(captions))
    pack(photos, work / name, shard_size=1024)
    return work / name


class Checks:
    def __init__(self, work: Path, data: Path, device: str) -> None:
        self.work, self.data, self.device, self.passed, self.runs = work, data, device, True, 0

    def train(self, model: Path, **settings: Any) -> list[dict[str, Any]]:
        self.runs += 1
        out = self.work / f"run-{self.runs}"
        usual = {"device": self.device, "max_steps": 3, "val_every": 3, "batch_size": 16, "compile": False}
        train_model(self.data, out, model=str(model), **usual | settings)
        return RunFolder(out).metrics()

    def check(self, what: str, passed: bool) -> None:
        print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)
        self.passed &= passed

    def same_steps(self, what: str, found: list[dict], expected: list[dict], tolerance: float) -> None:
        pairs = [(a[key], b[key]) for a, b in zip(found, expected, strict=True) for key in ("loss", "grad_norm")]
        error = max(abs(a - b) / b for a, b in pairs)
        self.check(f"{what}: losses and gradient norms differ by {error:.2%} at most", error < tolerance)

    def run(self, clip: Path, siglip: Path) -> None:
        full = {"recipe": "finetune-full", "lr": 1e-6}
        reference = self.train(clip, **full, precision="fp32", device="cpu")
        self.same_steps("float32, against the CPU", self.train(clip, **full, precision="fp32"), reference, 0.01)
        self.same_steps("micro-batches", self.train(clip, **full, precision="fp32", micro_batch=5), reference, 0.01)
        self.same_steps("the default precision", self.train(clip, **full), reference, 0.1)
        self.same_steps("float16", self.train(clip, **full, precision="amp"), reference, 0.1)
        for model, recipe in [*((clip, name) for name in RECIPES), (siglip, "finetune"), (siglip, "triplet-products")]:
            lines = self.train(model, recipe=recipe)
            self.check(f"{recipe} on {model.name}", all(line["loss"] is not None for line in lines))
        for batch in (4096, 16384):
            torch.cuda.reset_peak_memory_stats()
            rate = self.train(clip, **full, batch_size=batch, max_steps=2)[-1]["samples_per_s"]
            print(f"Batch {batch:,}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, {rate:,.0f} samples/s")


def main() -> None:
    own = argparse.ArgumentParser(description=__doc__)
    own.add_argument("--peer-python", help="the Python of an environment with open_clip's trainer")
    own.add_argument("--only", nargs="+", choices=("checks", "eager", "compiled"), default=("checks", "compiled"))
    arguments = own.parse_args()
    if not arguments.peer_python and list(arguments.only) != ["checks"]:
        own.error("timing needs --peer-python")
    with TemporaryDirectory() as name:
        work = Path(name)
        os.environ["MMRETRIEVAL_CACHE"] = str(work / "cache")
        model, few = save_random_model(work / "clip"), make_shards(work, "few", 200)
        checks = Checks(work, few, "cuda")
        if "checks" in arguments.only:
            checks.run(model, save_random_siglip(work / "siglip"))
            torch.cuda.empty_cache()
        if speeds := [mode for mode in arguments.only if mode != "checks"]:
            flags = [
                "--train-data",
                make_shards(work, "many", 1024 * core_count()),
                "--val-data",
                few,
                "--work",
                work / "speed",
            ]
            flags += ["--model", model, "--peer-python", arguments.peer_python, "--steps", 100]
            for mode in speeds:
                compiled = ["--compile"] if mode == "compiled" else []
                run_parts(Benchmark(parser().parse_args([*map(str, flags), *compiled])), ["speed"])
    sys.exit(not checks.passed)


if __name__ == "__main__":
    main()
