"""How far the fast engine's vectors and scores are from those of `--exact`."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mmretrieval import Model, Skips, load_model
from mmretrieval.data.sources import read_samples
from mmretrieval.data.text import read_lines
from mmretrieval.encode.prompts import fill
from mmretrieval.evaluate.metrics import classification_scores, retrieval_recalls

Pair = tuple[np.ndarray, np.ndarray]
"""The same inputs' vectors from the fast engine and from `--exact`."""


class Comparison:
    def __init__(self, model: str, work: Path) -> None:
        self._models = {"engine": load_model(model, device="cpu"), "exact": load_model(model, exact=True)}
        self._work = work / self._models["exact"].checkpoint.fingerprint[:12]
        self._work.mkdir(parents=True, exist_ok=True)

    def cosines(self, name: str, encode: Callable[[Model, Sequence], np.ndarray], inputs: Sequence) -> Pair:
        """Exact vectors take long and never change, so they are kept from run to run, by name."""
        kept = self._work / f"{name}-{len(inputs)}.npy"
        if not kept.exists():
            np.save(kept, encode(self._models["exact"], inputs))
        fast, exact = encode(self._models["engine"], inputs), np.load(kept)
        cosines = (fast * exact).sum(axis=1)
        print(f"{len(inputs):,} {name}: mean cosine {cosines.mean():.4f}, worst {cosines.min():.4f}", flush=True)
        return fast, exact

    def retrieval(self, source: str) -> None:
        samples = read_samples(source, Skips())
        captions = [caption for sample in samples for caption in sample.captions]
        owners = np.repeat(np.arange(len(samples)), [len(sample.captions) for sample in samples])
        images = self.cosines("captioned-pictures", Model.encode_images, samples)
        texts = self.cosines("captions", Model.encode_texts, captions)
        _print_scores(*(retrieval_recalls(*vectors, owners, (1, 5)) for vectors in zip(images, texts, strict=True)))

    def zeroshot(self, source: str, count: int | None, labels: list[str], templates: list[str]) -> None:
        samples = read_samples(source, Skips())[:count]
        targets = np.array([int(sample.label) for sample in samples])
        images = self.cosines("labelled-pictures", Model.encode_images, samples)
        prompts = self.cosines(
            "prompts", Model.encode_texts, [fill(form, label) for label in labels for form in templates]
        )
        means = [vectors.reshape(len(labels), len(templates), -1).mean(axis=1) for vectors in prompts]
        classes = [mean / np.linalg.norm(mean, axis=1, keepdims=True) for mean in means]
        _print_scores(*(classification_scores(*vectors, targets) for vectors in zip(images, classes, strict=True)))


def _print_scores(fast: dict[str, float], exact: dict[str, float]) -> None:
    for name, score in fast.items():
        print(f"  {name}: {score:.2%}, exact {exact[name]:.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--work", type=Path, required=True, help="keeps exact vectors; use one for each set of data")
    parser.add_argument("--pictures", nargs="+", help="any pictures, such as large photos")
    parser.add_argument("--captioned", help="a source with captions")
    parser.add_argument("--labelled", nargs=3, metavar=("SOURCE", "LABELS_FILE", "TEMPLATES_FILE"))
    parser.add_argument("--labelled-count", type=int, help="use only the first so many")
    arguments = parser.parse_args()
    comparison = Comparison(arguments.model, arguments.work)
    if arguments.pictures:
        comparison.cosines("pictures", Model.encode_images, read_samples(arguments.pictures, Skips()))
    if arguments.captioned:
        comparison.retrieval(arguments.captioned)
    if arguments.labelled:
        source, labels, templates = arguments.labelled
        comparison.zeroshot(source, arguments.labelled_count, read_lines(labels), read_lines(templates))


if __name__ == "__main__":
    main()
