"""Metric learning, side by side with pytorch-metric-learning on the same weights and pictures."""

import argparse
import shutil
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import open_clip
import torch
from pytorch_metric_learning import losses, miners, samplers
from timing import medians, process_cost, report, run_parts, seconds

from mmretrieval import Skips, evaluate_verification
from mmretrieval.data.parallel import batched
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sources import read_samples
from mmretrieval.evaluate.identity import identities_of
from mmretrieval.models.devices import half_precision
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train.comparisons import Side, within_groups
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.triplets import triplet_loss
from mmretrieval.train.validation import best_of

PARTS = ("mining", "products", "faces")
MARGIN, BATCH = 0.2, 64


def peer_loss(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    triplets = miners.TripletMarginMiner(MARGIN, "semihard")(vectors, labels)
    return losses.TripletMarginLoss(MARGIN)(vectors, labels, triplets)


def our_loss(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    side = Side(torch.nn.functional.normalize(vectors), labels, torch.ones_like(labels))
    [comparison] = within_groups(side, labels, side.vectors, labels)
    margins = torch.full((len(labels),), MARGIN)
    return triplet_loss(comparison, margins, distance="euclidean", miner="semi-hard", soft=False).loss


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments

    def mining(self) -> None:
        torch.manual_seed(0)
        vectors, labels = torch.randn(1800, 128, requires_grad=True), torch.arange(1800) // 4
        torch.testing.assert_close(our_loss(vectors, labels), peer_loss(vectors, labels), rtol=1e-3, atol=0)
        steps = (partial(seconds, lambda loss=loss: loss(vectors, labels).backward()) for loss in (our_loss, peer_loss))
        report("Semi-hard mining, loss and backward pass, 450 × 4 vectors of 128", *medians(*steps, rounds=5), "s")

    def products(self) -> None:
        train, val = self.arguments.products
        peer = self.peer(train, val, per_identity=4, steps=50)
        for recipe in self.recipes("triplet-products"):
            cost, run = self.ours(recipe, train, val)
            report(f"`{recipe}`, whole process", cost, peer, "s")
            print(f"| Its MAP@R | {best_of(run.verdicts()).scores['map@r']:.1%} | | |", flush=True)

    def faces(self) -> None:
        train, val, pairs = self.arguments.faces
        peer = self.peer(train, val, per_identity=2, steps=80)
        for recipe in self.recipes("triplet-faces"):
            cost, run = self.ours(recipe, train, val)
            report(f"`{recipe}`, whole process", cost, peer, "s")
            accuracy = evaluate_verification(val, pairs, model=run.model)["accuracy"]
            print(f"| Its verification accuracy | {accuracy:.1%} | | |", flush=True)

    def recipes(self, name: str) -> list[str]:
        return [f"{name}-quick"] if self.arguments.quick else [f"{name}-quick", name]

    def ours(self, recipe: str, train: str, val: str) -> tuple[float, RunFolder]:
        out = self.arguments.work / recipe
        shutil.rmtree(out, ignore_errors=True)
        command = [sys.executable, "-m", "mmretrieval", "train", "--config", recipe, "--train-data", train]
        command += ["--val-data", val, "--model", "fast", "--device", "cpu", "--out", out, *self.arguments.flags]
        return process_cost(command).seconds, RunFolder(out)

    def peer(self, train: str, val: str, *, per_identity: int, steps: int) -> float:
        """Its steps and one validation, without its start-up. Each is timed on `--peer-batches` and scaled up."""
        network, transform = open_clip.create_model_from_pretrained(f"local-dir:{find_checkpoint('fast').folder}")
        tower, samples, timed = network.visual, read_samples(train, Skips()), self.arguments.peer_batches
        labels, optimizer = identities_of(samples), torch.optim.AdamW(tower.parameters(), 1e-5)
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=half_precision(torch.device("cpu")) is not None)
        order = samplers.MPerClassSampler(labels, per_identity, BATCH, length_before_new_iter=BATCH * (steps + 1))

        def encode(rows: list[int]) -> torch.Tensor:
            with autocast:
                return tower(torch.stack([transform(read_picture(samples[row])) for row in rows])).float()

        def step(rows: list[int]) -> None:
            peer_loss(encode(rows), torch.from_numpy(labels[rows])).backward()
            optimizer.step()
            optimizer.zero_grad()

        first, *batches = islice(batched(order, BATCH), timed + 1)
        step(first)
        training = np.mean([seconds(partial(step, rows)) for rows in batches])
        with torch.no_grad():
            validating = seconds(partial(encode, first))
        return steps * training + len(read_samples(val, Skips())) / BATCH * validating


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", nargs=2, metavar=("TRAIN", "VAL"))
    parser.add_argument("--faces", nargs=3, metavar=("TRAIN", "VAL", "PAIRS"))
    parser.add_argument("--work", type=Path, default=Path("runs"), help="a folder for the runs")
    parser.add_argument("--peer-batches", type=int, default=6, help="how many of the peer's steps to time")
    parser.add_argument("--quick", action="store_true", help="leave out the long recipes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("flags", nargs="*", help="after --, more flags for mmretrieval train")
    arguments = parser.parse_args()
    run_parts(Benchmark(arguments), [part for part in arguments.only if getattr(arguments, part, True)])


if __name__ == "__main__":
    main()
