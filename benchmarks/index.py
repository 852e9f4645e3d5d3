"""Building, searching and rescanning large indexes, side by side with FAISS's flat index, autofaiss and rclip."""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import psutil
from index_data import draw, drawn_library, last_day, read_library, real_vectors, write_part
from PIL import Image
from timing import medians, process_cost, report, run_parts, seconds

from mmretrieval import Index, Model, Skips, update_index
from mmretrieval.data.sample import Sample
from mmretrieval.index import structure
from mmretrieval.models.names import find_checkpoint

COMMAND = Path(sys.executable).with_name("mmretrieval")
PARTS = ("build", "search", "recall", "real", "rescan", "build_large", "recall_large", "search_large")
QUERIES = 500
RESCANNED = 100_000
_AUTOFAISS = "import sys, autofaiss; autofaiss.build_index(*sys.argv[1:])"

Search = Callable[[np.ndarray], object]
FILTERS: dict[str, dict[str, Any]] = {
    "no filter": {},
    **{
        f"{share:.2%} by date".replace(".00", ""): {"until": last_day(share)}
        for share in (0.0001, 0.01, 0.1, 0.5, 0.99)
    },
    "10% in a folder of similar pictures": {"folder": "/photos/apart"},
    "the other 90%": {"folder": "/photos/rest"},
}


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work: Path = arguments.work.absolute()
        self.work.mkdir(parents=True, exist_ok=True)
        self.pictures, captions = real_vectors(arguments.captioned, self.work / "captioned.npz")
        self.texts = np.random.default_rng(0).permutation(captions)[:QUERIES]
        self.queries = np.concatenate([self.texts, draw(self.pictures, QUERIES, seed=10**6)])

    @cached_property
    def library(self) -> Path:
        return drawn_library(self.work / "vectors", self.pictures, self.arguments.count)

    @cached_property
    def large_library(self) -> Path:
        return drawn_library(self.work / "vectors-large", self.pictures, 10 * self.arguments.count)

    def build(self) -> None:
        ours = process_cost(_building(self.library, self.work / "index"))
        outputs = (self.work / "autofaiss.index", self.work / "autofaiss.json")
        peer = process_cost([self.arguments.autofaiss_python, "-c", _AUTOFAISS, self.library / "img_emb", *outputs])
        report("Build, against autofaiss", ours.seconds, peer.seconds, "s")
        facts = Index.open(self.work / "index").info()
        sizes = (size / facts["count"] for size in (facts["structure_size"], outputs[0].stat().st_size))
        report("The FAISS file, against autofaiss's", *sizes, "bytes a picture")

    def search(self) -> None:
        index, flat = Index.open(self.work / "index"), faiss.IndexFlatIP(self.texts.shape[1])
        for vectors, _ in read_library(self.library):
            flat.add(vectors)
        ours = partial(_search, index)
        peers = {"flat FAISS": flat, "autofaiss's index": faiss.read_index(str(self.work / "autofaiss.index"))}
        for name, peer in peers.items():
            times = _median_times([ours, partial(_search_faiss, peer)], self.texts[: 100 if peer is flat else None])
            report(f"Median search, against {name}", *times, "ms")
        for name, filter in list(FILTERS.items())[1:]:
            narrowed = partial(_search, index, **filter)
            first = 1000 * seconds(partial(narrowed, self.texts[0]))
            _note(
                f"Median search, {name}",
                f"{_median_times([narrowed], self.texts[:100])[0]:.2f} ms, the first {first:.0f}",
            )

    def recall(self) -> None:
        _report_recall(self.work / "index", self.library, self.queries, FILTERS)

    def real(self) -> None:
        """Held-out real pictures are the picture queries. The set is small, so exact search is turned off."""
        pictures = np.random.default_rng(0).permutation(real_vectors(self.arguments.real, self.work / "real.npz")[0])
        library, rest = self.work / "vectors-real", pictures[QUERIES:]
        write_part(library, 0, rest, image_path=[f"/photos/{row}.jpg" for row in range(len(rest))])
        shutil.rmtree(self.work / "index-real", ignore_errors=True)
        usual, structure.EXACT_ROWS = structure.EXACT_ROWS, 0
        update_index(library, self.work / "index-real", model="fast")
        queries = np.concatenate([self.texts, pictures[:QUERIES]])
        _report_recall(self.work / "index-real", library, queries, {f"{len(rest):,} real vectors": {}})
        structure.EXACT_ROWS = usual

    def rescan(self) -> None:
        from rclip_peer import Rclip

        photos, vectors = _small_files(self.work / "files", RESCANNED), draw(self.pictures, RESCANNED, seed=0)
        rclip = Rclip(self.arguments.rclip_python, self.work / "rclip")
        rclip.hold_files(sorted(photos.rglob("*.png")), vectors)
        update_index(photos, self.work / "index-files", model=_Dealer.of(vectors))
        ours = partial(process_cost, [COMMAND, "index", photos, "--index", self.work / "index-files"])
        times = medians(lambda: ours().seconds, lambda: rclip.rescan(photos).seconds, rounds=5)
        report(f"`index` with {RESCANNED:,} unchanged files, against rclip's rescan", *times, "s")

    def build_large(self) -> None:
        command = _building(self.large_library, self.work / "index-large")
        _note("Private memory to build ten times as many", f"{_private_peak(command) / 2**30:.2f} GiB")

    def recall_large(self) -> None:
        _report_recall(self.work / "index-large", self.large_library, self.queries, {"ten times as many": {}})

    def search_large(self) -> None:
        searches = [partial(_search, Index.open(self.work / name)) for name in ("index-large", "index")]
        report("Median search of ten times as many, against our own", *_median_times(searches, self.texts), "ms")


class _Dealer(Model):
    """`fast`, but dealing out given vectors, because embedding so many files would take an hour."""

    @classmethod
    def of(cls, vectors: np.ndarray) -> Model:
        model = cls.from_checkpoint(find_checkpoint("fast"))
        model.vectors = vectors
        return model

    def stream_samples(self, samples: Iterable[Sample], skips: Skips) -> Iterator[tuple[Sample, np.ndarray]]:
        return zip(samples, self.vectors, strict=False)


def _building(library: Path, index: Path) -> list[object]:
    shutil.rmtree(index, ignore_errors=True)
    return [COMMAND, "index", library, "--index", index]


def _search(index: Index, query: np.ndarray, **filter: Any) -> list[str]:
    return [hit.path for hit in index.search(vector=query, **filter)]


def _search_faiss(index: faiss.Index, query: np.ndarray) -> object:
    return index.search(query[None], 10)


def _median_times(searches: list[Search], queries: np.ndarray) -> list[float]:
    """Milliseconds, one query at a time. The searches take turns on runs of 25 queries, after one pass to warm up."""
    times: list[list[float]] = [[] for _ in searches]
    for start in [*range(0, len(queries), 25)] * 2:
        for search, own in zip(searches, times, strict=True):
            own += [seconds(partial(search, query)) for query in queries[start : start + 25]]
    return [1000 * statistics.median(own[len(queries) :]) for own in times]


def _report_recall(folder: Path, library: Path, queries: np.ndarray, filters: dict[str, dict[str, Any]]) -> None:
    index = Index.open(folder)
    for (name, filter), truth in zip(
        filters.items(), _true_paths(library, queries, list(filters.values())), strict=True
    ):
        found = [
            len(true & set(_search(index, query, **filter))) / 10 for query, true in zip(queries, truth, strict=True)
        ]
        _note(f"Recall@10, {name}", f"text {np.mean(found[:QUERIES]):.3f}, pictures {np.mean(found[QUERIES:]):.3f}")
    facts = index.info()
    _note(
        f"What `info` says of {facts['kind']}",
        f"text {facts['text_recall']:.3f}, pictures {facts['picture_recall']:.3f}",
    )


def _true_paths(library: Path, queries: np.ndarray, filters: list[dict[str, Any]]) -> list[list[set[str]]]:
    """For each filter and query, the ten best by FAISS's exact search."""
    heaps, paths = [faiss.ResultHeap(len(queries), 10, keep_max=True) for _ in filters], []
    for vectors, columns in read_library(library):
        for filter, heap in zip(filters, heaps, strict=True):
            passes = np.char.startswith(columns["image_path"], filter.get("folder", ""))
            rows = np.flatnonzero(passes & (columns["taken"] <= filter["until"]) if "until" in filter else passes)
            if len(rows):
                scores, found = faiss.knn(queries, vectors[rows], min(10, len(rows)), faiss.METRIC_INNER_PRODUCT)
                heap.add_result(scores, rows[found] + len(paths))
        paths += columns["image_path"].tolist()
    return [[{paths[row] for row in rows} for rows in heap.I] for heap in heaps]


def _private_peak(command: list[object]) -> int:
    """The most bytes that a process and its children held at once, apart from mapped files. It needs Linux."""
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            members = [member.memory_info() for member in (process, *process.children(recursive=True))]
            peak = max(peak, sum(memory.rss - memory.shared for memory in members))
        time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return peak


def _small_files(folder: Path, count: int) -> Path:
    """Different pictures of one pixel, 500 to a folder. A rescan opens none of them."""
    for number in range(count):
        file = folder / f"album-{number // 500:03d}" / f"IMG_{number:06d}.png"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (1, 1), number).save(file)
    return folder


def _note(what: str, ours: str) -> None:
    print(f"| {what} | {ours} | | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captioned", nargs="+", required=True, help="pictures to draw around, whose captions query")
    parser.add_argument("--real", nargs="+", required=True, help="as many real pictures as there are")
    parser.add_argument("--autofaiss-python", type=Path, required=True, help="the Python of autofaiss 2.18")
    parser.add_argument("--rclip-python", type=Path, required=True, help="the Python of rclip 3.3")
    parser.add_argument("--work", type=Path, required=True, help="a folder for 30 GB of vectors and indexes")
    parser.add_argument("--count", type=int, default=1_000_000, help="vectors, in whole hundred thousands")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="later parts use what earlier ones built"
    )
    arguments = parser.parse_args()
    run_parts(Benchmark(arguments), arguments.only)


if __name__ == "__main__":
    main()
