"""How often a search says that nothing matches well, and how often a label is said to fit: rightly and wrongly."""

import argparse
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from index_data import draw

from mmretrieval import Skips, load_model
from mmretrieval.data.sources import read_samples
from mmretrieval.data.text import read_lines
from mmretrieval.encode.prompts import make_prompts
from mmretrieval.encode.subjects import load_subjects
from mmretrieval.search.classify import MIN_FIT
from mmretrieval.search.matching import JUDGED, matches_well

WORDS = (
    *("dog", "man", "woman", "boy", "girl", "baby", "crowd", "beach", "street", "mountain", "pool", "field", "water"),
    *("snow", "grass", "tree", "bike", "ball", "car", "boat", "guitar", "horse", "bench", "swing", "hat", "building"),
)
SIZES = (10, 100, 750)
DRAWN = 1_000_000
_TRIALS = 500
_BLOCK = 20_000


class Calibration:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._model = load_model(arguments.model)
        self._work = arguments.work / arguments.model
        self._subjects, self._random = load_subjects(self._model), np.random.default_rng(0)
        samples = read_samples(arguments.captioned, Skips())
        others = read_samples(arguments.foreign, Skips())[: arguments.foreign_count]
        self._pictures = self._kept("pictures", self._model.encode_images, samples)
        self._captions = self._kept("captions", self._model.encode_texts, [sample.captions[0] for sample in samples])
        self._others = self._kept("others", self._model.encode_images, others)
        self._names = self._kept("names", self._model.encode_texts, read_lines(arguments.foreign_names))
        self._words = self._kept("words", self._model.encode_texts, WORDS)
        self._prompts = self._kept("prompts", self._model.encode_texts, make_prompts(WORDS, None))
        tokens = [[set(re.findall("[a-z]+", text.lower())) for text in sample.captions] for sample in samples]
        self._mentions = np.array([[sum(word in text for text in texts) for texts in tokens] for word in WORDS])

    def searches(self) -> None:
        """The library is drawn from the last 750 pictures, and the captions are those of the others."""
        library, asked = self._pictures[-SIZES[-1] :], len(self._pictures) - SIZES[-1]
        captions, right = self._captions[:asked], self._pictures[:asked]
        print(f"| Searches with the notice | {' | '.join(f'{size:,}' for size in (*SIZES, DRAWN))} |")
        print("|---" * (len(SIZES) + 2) + "|")
        best, best_for_names = np.split(self._best_of_drawn(np.vstack([captions, self._names]), library), [asked])
        self._row("A caption, its picture present", captions, library, best, right)
        self._word_row("A word, one such picture present", present=True)
        self._row("A caption, its picture absent", captions, library, best)
        self._word_row("A word that no caption there has", present=False)
        self._row(
            "A caption, in the foreign library", captions, self._others, self._best_of_drawn(captions, self._others)
        )
        self._row("A foreign name", self._names, library, best_for_names)

    def labels(self) -> None:
        fit = self._subjects.fit(self._pictures, self._prompts).T
        for bar in (MIN_FIT - 0.5, MIN_FIT, MIN_FIT + 0.5):
            right, wrong = (fit[self._mentions >= 3] >= bar).mean(), (fit[self._mentions == 0] >= bar).mean()
            print(
                f"A fit of {bar}: {right:.0%} of the words that most captions have, {wrong:.1%} of those that none has"
            )

    def _row(
        self, title: str, texts: np.ndarray, library: np.ndarray, best: np.ndarray, right: np.ndarray | None = None
    ) -> None:
        extra = np.empty((len(texts), 0, texts.shape[1])) if right is None else right[:, None]
        trials = np.arange(_TRIALS) % len(texts)
        shares = [np.mean([self._noticed(texts[n], library, extra[n], size) for n in trials]) for size in SIZES]
        shares.append(
            np.mean([self._judge(*case, DRAWN) for case in zip(texts, np.hstack([best, extra]), strict=True)])
        )
        print(f"| {title} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)

    def _word_row(self, title: str, *, present: bool) -> None:
        def noticed(word: int, size: int) -> bool:
            shown = self._random.permutation(np.flatnonzero(self._mentions[word] >= 3))[: int(present)]
            return self._noticed(
                self._words[word], self._pictures[self._mentions[word] == 0], self._pictures[shown], size
            )

        shares = [np.mean([noticed(trial % len(WORDS), size) for trial in range(_TRIALS)]) for size in SIZES]
        print(f"| {title} | {' | '.join(f'{share:.0%}' for share in shares)} | |", flush=True)

    def _noticed(self, text: np.ndarray, library: np.ndarray, extra: np.ndarray, size: int) -> bool:
        pictures = np.vstack([library[self._random.permutation(len(library))[: size - len(extra)]], extra])
        return self._judge(text, pictures, len(pictures))

    def _judge(self, text: np.ndarray, pictures: np.ndarray, size: int) -> bool:
        return not matches_well(self._subjects, text, pictures[np.argsort(-pictures @ text)[:JUDGED]], size)

    def _best_of_drawn(self, texts: np.ndarray, real: np.ndarray) -> np.ndarray:
        """[texts, n, dimension]: each text's best vectors of every block."""
        blocks = chain([real], (draw(real, _BLOCK, seed) for seed in range(DRAWN // _BLOCK)))
        return np.hstack([block[np.argpartition(texts @ block.T, -JUDGED)[:, -JUDGED:]] for block in blocks])

    def _kept(self, name: str, encode: Callable[[Sequence], np.ndarray], inputs: Sequence) -> np.ndarray:
        file = self._work / f"{name}-{len(inputs)}.npy"
        if not file.exists():
            self._work.mkdir(parents=True, exist_ok=True)
            np.save(file, encode(inputs))
        return np.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--work", type=Path, required=True, help="keeps the vectors; use one for each set of data")
    parser.add_argument("--captioned", required=True, help="Flickr8k's 1,000 validation photos")
    parser.add_argument("--foreign", required=True, help="a library that shows quite other things")
    parser.add_argument("--foreign-names", required=True, help="a file with the names of those things")
    parser.add_argument("--foreign-count", type=int, help="use only the first so many of its pictures")
    calibration = Calibration(parser.parse_args())
    calibration.searches()
    calibration.labels()


if __name__ == "__main__":
    main()
