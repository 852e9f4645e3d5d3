"""Metric learning, side by side with pytorch-metric-learning on the same weights and pictures."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from pytorch_metric_learning import losses, miners, samplers
from sklearn.metrics import roc_curve
from timing import medians, process_cost, report, run_parts, seconds

from mmretrieval import Model, Skips, evaluate_identity, evaluate_retrieval, evaluate_verification, load_model
from mmretrieval.data.parallel import batched
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Sample
from mmretrieval.data.sources import read_samples
from mmretrieval.encode.model import ModelLike
from mmretrieval.evaluate.identity import identities_of
from mmretrieval.evaluate.metrics import identity_scores
from mmretrieval.models.devices import half_precision
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train.comparisons import Side, within_groups
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.triplets import triplet_loss

PARTS = ("mining", "products", "faces")
MARGIN, BATCH = 0.2, 64


class Run(NamedTuple):
    seconds: float
    model: Model | Path


def peer_loss(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    triplets = miners.TripletMarginMiner(MARGIN, "semihard")(vectors, labels)
    return losses.TripletMarginLoss(MARGIN)(vectors, labels, triplets)


def our_loss(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    side = Side(torch.nn.functional.normalize(vectors), labels, torch.ones_like(labels))
    [comparison] = within_groups(side, labels, side.vectors, labels)
    margins = torch.full((len(labels),), MARGIN)
    return triplet_loss(comparison, margins, distance="euclidean", miner="semi-hard", soft=False).loss


def all_pairs_accuracy(vectors: np.ndarray, ids: np.ndarray) -> float:
    """At the best threshold. Same and different pairs weigh equally, and a person's same pairs as at most six."""
    first, second = np.triu_indices(len(ids), 1)
    sizes = np.bincount(ids)[ids[first]]
    same = ids[first] == ids[second]
    weights = np.where(same, 1 / np.maximum(1, sizes * (sizes - 1) / 2 / 6), 1)
    wrong, right, _ = roc_curve(same, (vectors @ vectors.T)[first, second], sample_weight=weights)
    return float((right + 1 - wrong).max() / 2)


def narrowed(folder: Path, width: int) -> Model:
    """With the head that `projection = width` fits to the same tower, which is the last rows of a wider one."""
    checkpoint = find_checkpoint(folder)
    additions = replace(checkpoint.additions, head=checkpoint.additions.head[-width:])
    return Model.from_encoder(checkpoint.load(), additions=additions)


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

        def scores(model: ModelLike) -> dict[str, float]:
            found = {"MAP@R": evaluate_identity(val, model=model)["map@r"]}
            if captioned := self.arguments.captioned:
                recalls = evaluate_retrieval(captioned, model=model)
                found["Recall@1 from text to picture"] = recalls["image_retrieval_recall@1"]
            return found

        self.compare("triplet-products", train, val, peer, scores)

    def faces(self) -> None:
        train, val, pairs = self.arguments.faces
        peer = self.peer(train, val, per_identity=2, steps=80)

        def scores(model: ModelLike) -> dict[str, float]:
            kept, vectors = load_model(model, int8=False).encode_samples(read_samples(val, Skips()), Skips())
            found = {
                "Accuracy": evaluate_verification(val, pairs, model=model)["accuracy"],
                "Accuracy on all pairs": all_pairs_accuracy(vectors, identities_of(kept)),
                "MAP@R": identity_scores(vectors, identities_of(kept))["map@r"],
            }
            if isinstance(model, Path):
                found["Accuracy at 128"] = evaluate_verification(val, pairs, model=narrowed(model, 128))["accuracy"]
            return found

        self.compare("triplet-faces", train, val, peer, scores)

    def compare(self, name: str, train: str, val: str, peer: Run, scores: Callable[[ModelLike], dict]) -> None:
        recipes = [f"{name}-quick"] if self.arguments.quick else [f"{name}-quick", name]
        runs = {recipe: self.ours(recipe, train, val) for recipe in recipes}
        untuned, theirs = ({key: f"{value:.1%}" for key, value in scores(one).items()} for one in ("fast", peer.model))
        for recipe, ours in runs.items():
            report(f"`{recipe}`, whole process", ours.seconds, peer.seconds, "s")
            for key, value in scores(ours.model).items():
                print(
                    f"| {key}, untuned {untuned.get(key, '-')} | {value:.1%} | {theirs.get(key, '-')} | |", flush=True
                )

    def ours(self, recipe: str, train: str, val: str) -> Run:
        out = self.arguments.work / recipe
        shutil.rmtree(out, ignore_errors=True)
        command = [sys.executable, "-m", "mmretrieval", "train", "--config", recipe, "--train-data", train]
        command += ["--val-data", val, "--model", "fast", "--device", "cpu", "--out", out, *self.arguments.flags]
        return Run(process_cost(command).seconds, RunFolder(out).model)

    def peer(self, train: str, val: str, *, per_identity: int, steps: int) -> Run:
        """Its time is that of its steps and of one pass over the validation pictures, without its start-up."""
        encoder = find_checkpoint("fast").load()
        tower, samples = encoder.network.visual, read_samples(train, Skips())
        transform = image_transform_v2(PreprocessCfg(**tower.preprocess_cfg), is_train=False)
        labels, optimizer = identities_of(samples), torch.optim.AdamW(tower.parameters(), 1e-5)
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=half_precision(torch.device("cpu")) is not None)
        np.random.seed(0)
        order = samplers.MPerClassSampler(labels, per_identity, BATCH, length_before_new_iter=BATCH * steps)

        def encode(some: Iterable[Sample]) -> torch.Tensor:
            with autocast:
                return tower(torch.stack([transform(read_picture(sample)) for sample in some])).float()

        def work() -> None:
            for rows in batched(order, BATCH):
                peer_loss(encode(samples[row] for row in rows), torch.from_numpy(labels[rows])).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for some in batched(read_samples(val, Skips()), BATCH):
                    encode(some)

        return Run(seconds(work), Model.from_encoder(encoder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", nargs=2, metavar=("TRAIN", "VAL"))
    parser.add_argument("--captioned", help="pictures with captions, to see what tuning on products does to text")
    parser.add_argument("--faces", nargs=3, metavar=("TRAIN", "VAL", "PAIRS"))
    parser.add_argument("--work", type=Path, default=Path("runs"), help="a folder for the runs")
    parser.add_argument("--quick", action="store_true", help="leave out the long recipes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("flags", nargs="*", help="after --, more flags for mmretrieval train")
    arguments = parser.parse_args()
    run_parts(Benchmark(arguments), [part for part in arguments.only if getattr(arguments, part, True)])


if __name__ == "__main__":
    main()
