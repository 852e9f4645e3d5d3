"""The whole loop on a labelled library: search, mark as the labels say, export, train, index again, and search anew."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmretrieval import Index, Skips
from mmretrieval.data.sample import Sample
from mmretrieval.data.sources import read_samples
from mmretrieval.data.storage import read_bytes
from mmretrieval.data.text import read_lines

SHOWN = 20
"""How many results of each search are marked."""
Queries = list[tuple[str | bytes, str]]
"""Texts or pictures, each with the label of its right results."""


class Loop:
    """A fifth of the pictures stay out of the library, and a quarter of the labels are never searched for."""

    def __init__(self, source: str, names: list[str], count: int | None, work: Path) -> None:
        samples = read_samples(source, Skips())
        samples = [samples[n] for n in np.random.default_rng(0).permutation(len(samples))[:count]]
        outside, library = samples[: len(samples) // 5], samples[len(samples) // 5 :]
        self._work, self._names, self._sizes = work, names, Counter(sample.label for sample in library)
        labels = sorted(self._sizes, key=int)
        unmarked = labels[3::4]
        self._marked = [label for label in labels if label not in unmarked]
        self._held_out: dict[str, Queries] = {
            "New photos of marked products": _photos(outside, self._marked),
            "New photos of other products": _photos(outside, unmarked),
            "Marked names, reworded": [(f"{names[int(label)]} in a grocery shop", label) for label in self._marked],
            "Names of other products": [(names[int(label)], label) for label in unmarked],
        }
        for sample in library:
            file = work / "library" / str(sample.label) / Path(sample.path).name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(read_bytes(sample))

    def run(self, model: str, train_flags: Sequence[str]) -> None:
        work = self._work
        _command("index", work / "library", "--index", work / "before", "--model", model)
        self._mark(Index.open(work / "before"))
        report = json.loads(_command("marks", "--index", work / "before", "--out", work / "marks", "--json"))
        print(f"{report['queries']} searches gave {report['triplets']:,} triplets of {report['pictures']} pictures")
        data = ("--train-data", report["table"], "--model", model, "--out", work / "tuned")
        _command("train", "--config", "triplet-marks", *data, *train_flags)
        _command("index", work / "library", "--index", work / "after", "--model", work / "tuned" / "model")
        print("| Held-out queries | Count | Before | After |\n|---|---|---|---|")
        indexes = Index.open(work / "before"), Index.open(work / "after")
        for title, queries in self._held_out.items():
            before, after = (self._recall(index, queries) for index in indexes)
            print(f"| {title} | {len(queries)} | {before:.1%} | {after:.1%} |")

    def _mark(self, index: Index) -> None:
        """For each marked product: one search by its name, and one by one of its photos."""
        for label in self._marked:
            for query in (self._names[int(label)], *index.browse(1, where={"label": label})):
                for hit in index.search(like=[query], top=SHOWN, marks=False):
                    index.mark(query, hit, hit.label == label)

    def _recall(self, index: Index, queries: Queries) -> float:
        """Recall at R: of the R right pictures, the share that is among the first R results."""
        results = ((index.search(like=[query], top=self._sizes[label], marks=False), label) for query, label in queries)
        return float(np.mean([np.mean([hit.label == label for hit in hits]) for hits, label in results]))


def _photos(samples: list[Sample], labels: list[str]) -> Queries:
    return [(read_bytes(sample), sample.label) for sample in samples if sample.label in labels]


def _command(*arguments: object) -> str:
    command = [sys.executable, "-m", "mmretrieval", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flags go to train.")
    parser.add_argument("source", help="pictures whose labels are numbers")
    parser.add_argument("names", help="a file whose line N, from 0, names label N")
    parser.add_argument("--work", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="fast")
    parser.add_argument("--count", type=int, help="use only so many of the pictures")
    arguments, train_flags = parser.parse_known_args()
    loop = Loop(arguments.source, read_lines(arguments.names), arguments.count, arguments.work.absolute())
    loop.run(arguments.model, train_flags)


if __name__ == "__main__":
    main()
