"""Which altered copies `duplicates` finds, how many different shots it groups, and how it scales."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mmretrieval import Hit, Index, Skips, update_index
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sources import read_samples
from mmretrieval.search.duplicates import SUSPECT
from mmretrieval.search.pairs import near_pairs


def _cropped(picture: Image.Image, share: float) -> Image.Image:
    width, height = picture.size
    return picture.crop(
        (0.3 * share * width, 0.7 * share * height, (1 - 0.7 * share) * width, (1 - 0.3 * share) * height)
    )


CHANGES: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
    "halved": (lambda picture: ImageOps.scale(picture, 0.5), 85),
    "200 pixels": (lambda picture: ImageOps.contain(picture, (200, 200)), 85),
    "quality 30": (lambda picture: picture, 30),
    "cropped by a tenth": (lambda picture: _cropped(picture, 0.1), 85),
}
"""Each with the JPEG quality to save at."""


def accuracy(work: Path, model: str, originals: str, shots: str, count: int) -> None:
    """Each kind of copy is in the library alone with the originals, so that no other copy links the two."""
    pictures = [read_picture(sample) for sample in read_samples(originals, Skips())]
    folders = {"original": (lambda picture: picture, 95), **CHANGES}
    for name, (change, quality) in folders.items():
        _save(work / "pictures" / name, [change(picture) for picture in pictures], quality)
    _save(work / "shots", [read_picture(sample) for sample in read_samples(shots, Skips())[:count]], 95)
    update_index([work / "pictures", work / "shots"], work / model, model=model)
    found: dict[float | None, list[float]] = {None: [], 0.9: [], 0.95: [], 0.98: []}
    with Index.open(work / model) as index:
        for threshold, shares in found.items():
            shares.append(sum(map(len, index.duplicates(threshold, folder=str(work / "shots")))) / count)
        for name in CHANGES:
            listing = work / "pair.csv"
            files = [file for kind in ("original", name) for file in (work / "pictures" / kind).iterdir()]
            listing.write_text("image,pair\n" + "".join(f"{file},{name}\n" for file in files))
            update_index(listing, work / model)
            for threshold, shares in found.items():
                shares.append(sum(map(_is_pair, index.duplicates(threshold, where={"pair": name}))) / len(pictures))
    print(f"| Threshold | Different shots | {' | '.join(CHANGES)} |\n{'|---' * (len(CHANGES) + 2)}|")
    for threshold, shares in found.items():
        print(f"| {threshold or 'none'} | {' | '.join(f'{share:.0%}' for share in shares)} |")


def scale(real: np.ndarray, count: int) -> None:
    """Vectors drawn around real ones, of which the last thousand are copies of the first, at a cosine near 0.93."""
    random, mean = np.random.default_rng(0), real.mean(axis=0)
    _, spread, axes = np.linalg.svd(real - mean, full_matrices=False)
    shape = (spread[:, None] * axes / len(real) ** 0.5).astype(np.float32)
    vectors = np.empty((count, real.shape[1]), np.float16)
    for start in range(0, count, 1000):
        noise = 0.6 * random.standard_normal((1000, len(shape)), np.float32) @ shape
        block = (vectors[:1000] if start == count - 1000 else 0.2 * mean + 0.8 * random.choice(real, 1000)) + noise
        vectors[start : start + 1000] = block / np.linalg.norm(block, axis=1, keepdims=True)
    started = time.perf_counter()
    pairs, cosines = near_pairs(vectors, np.arange(count), SUSPECT)
    copies = pairs[:, 1] - pairs[:, 0] == count - 1000
    print(
        f"{count:,} vectors: {time.perf_counter() - started:.1f} s, {len(pairs):,} pairs, "
        f"{copies.sum() / 1000:.1%} of the copies, at a mean cosine of {cosines[copies].mean():.3f}"
    )


def _save(folder: Path, pictures: list[Image.Image], quality: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.jpg", quality=quality)


def _is_pair(group: list[Hit]) -> bool:
    return len(group) == 2 and len({Path(hit.path).name for hit in group}) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--work", type=Path, help="a folder for the pictures and their index")
    parser.add_argument("--originals", help="photos at their own size")
    parser.add_argument("--shots", help="many photos of the same few things")
    parser.add_argument("--shot-count", type=int, default=200)
    parser.add_argument("--vectors", type=Path, help="real picture vectors in a .npy file, to draw more around")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000], help="whole thousands")
    arguments = parser.parse_args()
    if arguments.originals:
        accuracy(arguments.work.absolute(), arguments.model, arguments.originals, arguments.shots, arguments.shot_count)
    for count in arguments.counts if arguments.vectors else ():
        scale(np.load(arguments.vectors), count)


if __name__ == "__main__":
    main()
