"""Training speed, memory and quality, side by side with open_clip's trainer on the same weights and pictures."""

import argparse
import re
import shutil
import statistics
import sys
from functools import cached_property
from itertools import chain
from pathlib import Path

import open_clip
import torch
from timing import Cost, process_cost, report, run_parts
from webdataset import TarWriter

from mmretrieval import Skips, evaluate_retrieval, evaluate_zeroshot, load_model
from mmretrieval.data.parallel import core_count
from mmretrieval.data.sample import Sample
from mmretrieval.data.sources import read_samples
from mmretrieval.data.storage import read_bytes
from mmretrieval.data.text import read_lines
from mmretrieval.models.devices import choose_device, half_precision
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.validation import Verdict, best_of

PARTS = ("speed", "quick", "quality", "memory")
WARM_STEPS = {"cpu": 2, "gpu": 40}
"""Left out of the rates. On a GPU, the peer's workers have that many batches ready before its first step ends."""
RECALLS = {"text to picture": "image_retrieval_recall@1", "picture to text": "text_retrieval_recall@1"}


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work: Path = arguments.work.absolute()
        self.work.mkdir(parents=True, exist_ok=True)
        self.device = choose_device(arguments.device)
        self.samples = read_samples(arguments.train_data, Skips())

    def speed(self) -> None:
        batch, steps = 64 if self.device == "cpu" else 1024, self.arguments.steps
        flags = ["--config", "finetune-full", "--batch-size", batch, "--max-steps", steps, "--val-every", steps]
        ours, run = self.ours("speed", *flags, "--compile" if self.arguments.compile else "--no-compile", brief=True)
        peer, logs = self.peer("speed", batch, samples=batch * steps)
        warm = WARM_STEPS["cpu" if self.device == "cpu" else "gpu"]
        peer_rates = list(map(float, re.findall(r"([\d.]+)/s, ", (logs / "out.log").read_text())))[warm:]
        lines = run.metrics()[warm:]
        rates = [line["samples_per_s"] for line in lines]
        what = f"All weights, batch {batch}" + (", compiled" if self.arguments.compile else "")
        report(what, *map(statistics.harmonic_mean, (rates, peer_rates)), "samples/s")
        report("Peak memory of the process", ours.megabytes, peer.megabytes, "MB")
        waiting = statistics.fmean([line["data_wait"] for line in lines], [1 / rate for rate in rates])
        print(f"| Time waiting for data | {waiting:.1%} | | |", flush=True)

    def quick(self) -> None:
        ours, run = self.ours("quick", "--config", "finetune-quick")
        report("finetune-quick against one pass, whole process", ours.seconds, self.peer_pass[0].seconds, "s")
        self.print_recalls("finetune-quick", best_of(run.verdicts()))

    def quality(self) -> None:
        ours, run = self.ours("quality")
        report("The default recipe against one pass, whole process", ours.seconds, self.peer_pass[0].seconds, "s")
        self.print_recalls("The default recipe", best_of(run.verdicts()))
        if self.arguments.zeroshot:
            before, *after = map(self.zeroshot_accuracy, (self.arguments.model, run.model, self.peer_pass[1]))
            print(f"| Zero-shot accuracy, from {before:.1%} | {after[0]:.1%} | {after[1]:.1%} | |")

    def memory(self) -> None:
        # Two steps, because the optimizer's state exists only from the second.
        flags = ["--config", "finetune-full", "--max-steps", 2, "--batch-size"]
        large, small = (self.ours("memory", *flags, batch, brief=True)[0].megabytes for batch in (4096, 64))
        print(f"| Peak memory at batch 4,096, and ours at 64 | {large:.0f} MB | {small:.0f} MB | {large / small:.2f} |")

    def ours(self, name: str, *flags: object, brief: bool = False) -> tuple[Cost, RunFolder]:
        """`brief` validates on a few pictures only."""
        out = self.work / f"ours-{name}"
        shutil.rmtree(out, ignore_errors=True)
        val = self.arguments.val_data
        if brief:
            val = self.write_shard("few.tar", read_samples(val, Skips())[:16])
        command = [sys.executable, "-m", "mmretrieval", "train", "--train-data", self.arguments.train_data]
        command += ["--val-data", val, "--model", self.arguments.model, "--device", self.device, "--out", out]
        return process_cost([*command, *flags]), RunFolder(out)

    def peer(self, name: str, batch: int, *, samples: int, validate: bool = False) -> tuple[Cost, Path]:
        logs = self.work / f"peer-{name}"
        shutil.rmtree(logs, ignore_errors=True)
        workers = core_count()
        # open_clip reads a `txt` field as one caption, and needs a shard for each worker.
        for worker in range(workers):
            self.write_shard(f"peer-{worker:03d}.tar", self.samples[worker::workers])
        flags = {
            "--model": f"local-dir:{find_checkpoint(self.arguments.model).folder}",
            "--train-data": self.work / f"peer-{{000..{workers - 1:03d}}}.tar",
            "--dataset-type": "webdataset",
            "--train-num-samples": samples,
            "--precision": "amp_bf16" if half_precision(torch.device(self.device)) == torch.bfloat16 else "fp32",
            **{"--batch-size": batch, "--epochs": 1, "--lr": 1e-5, "--warmup": 8, "--workers": workers},
            **{"--device": self.device, "--logs": self.work, "--name": logs.name, "--log-every-n-steps": 1},
        }
        if self.device != "cpu":
            flags["--opt-kwargs"] = "fused=True"
        if validate:
            val = read_samples(self.arguments.val_data, Skips())
            flags |= {"--val-data": self.write_shard("peer-val.tar", val), "--val-num-samples": len(val)}
        command = [self.arguments.peer_python, "-m", "open_clip_train.main", *chain.from_iterable(flags.items())]
        return process_cost([*command, *(["--torchcompile"] if self.arguments.compile else [])]), logs

    @cached_property
    def peer_pass(self) -> tuple[Cost, Path]:
        """The cost of open_clip's one pass, and its model as a folder."""
        cost, logs = self.peer("pass", 64, samples=len(self.samples), validate=True)
        encoder = find_checkpoint(self.arguments.model).load()
        open_clip.load_checkpoint(encoder.network, str(logs / "checkpoints" / "epoch_1.pt"), weights_only=True)
        encoder.save(logs / "model")
        return cost, logs / "model"

    @cached_property
    def peer_scores(self) -> dict[str, float]:
        return evaluate_retrieval(self.arguments.val_data, model=load_model(self.peer_pass[1], exact=True))

    def print_recalls(self, what: str, ours: Verdict) -> None:
        for name, key in RECALLS.items():
            print(f"| {what}: recall@1, {name} | {ours.scores[key]:.1%} | {self.peer_scores[key]:.1%} | |", flush=True)

    def zeroshot_accuracy(self, model: str | Path) -> float:
        source, labels, templates = self.arguments.zeroshot
        exact = load_model(model, exact=True)
        return evaluate_zeroshot(source, read_lines(labels), templates=read_lines(templates), model=exact)["acc1"]

    def write_shard(self, name: str, samples: list[Sample]) -> Path:
        """JPEG pictures, each with its first caption."""
        with (self.work / name).open("wb") as file, TarWriter(file) as writer:
            for number, sample in enumerate(samples):
                writer.write({"__key__": str(number), "jpg": read_bytes(sample), "txt": sample.captions[0]})
        return self.work / name


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-data", required=True, help="captioned JPEG pictures")
    parser.add_argument("--val-data", required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--peer-python", type=Path, help="the Python of an environment with open_clip's trainer")
    parser.add_argument("--zeroshot", nargs=3, metavar=("SOURCE", "LABELS", "TEMPLATES"), help="to measure forgetting")
    parser.add_argument("--model", default="fast", help="an open_clip model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=12, help="of the speed part")
    parser.add_argument("--compile", action="store_true", help="torch.compile for both trainers")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    return parser


def main() -> None:
    arguments = parser().parse_args()
    if not arguments.peer_python and arguments.only != ["memory"]:
        parser().error("every part but memory needs --peer-python")
    run_parts(Benchmark(arguments), arguments.only)


if __name__ == "__main__":
    main()
