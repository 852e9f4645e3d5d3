"""Every command, and each Python call and endpoint that answers a query, on a library and on one ten times as large."""

import argparse
import base64
import http.client
import json
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from photos import WEB_SIZE, make_photos
from timing import process_cost, running, seconds

from mmretrieval import Index, load_model
from mmretrieval.data.examples import example_pictures
from mmretrieval.encode.subjects import SUBJECTS

Timings = Iterator[tuple[str, float]]
PROGRAM = (sys.executable, "-m", "mmretrieval")
ROUNDS = 9


class Library:
    def __init__(self, arguments: argparse.Namespace, count: int) -> None:
        self.model, self.work = arguments.model, arguments.work.absolute() / f"{arguments.model}-{count}"
        shutil.rmtree(self.work, ignore_errors=True)
        self.photos, self.index = self.work / "photos", self.work / "index"
        *photos, self.query = sorted(make_photos(arguments.photos, self.work, count + 1, WEB_SIZE).iterdir())
        for number, photo in enumerate(photos):
            folder = self.photos / SUBJECTS[number % 5]
            folder.mkdir(parents=True, exist_ok=True)
            photo.rename(folder / photo.name).with_suffix(".txt").write_text(f"A photo with the number {number}.")

    def commands(self) -> Timings:
        model, index, labels = ("--model", self.model), ("--index", self.index), ("--labels", ",".join(SUBJECTS[:5]))
        commands = {
            "`pack`": ("pack", self.photos, "--out", self.work / "shards"),
            "`index`": ("index", self.photos, *index, *model),
            "`index` again": ("index", self.photos, *index),
            "`info`": ("info", *index),
            "`search` by text": ("search", "a red bicycle", *index),
            "`search --image`": ("search", "--image", self.query, *index),
            "`search --captions`": ("search", "--captions", "--image", self.query, *index),
            "`duplicates`": ("duplicates", *index),
            "`classify --index`": ("classify", *index, *labels, "--save-tags"),
            "`classify`": ("classify", self.photos, *labels, *model),
            "`embed`": ("embed", self.work / "shards", "--out", self.work / "vectors", *model),
            "`eval retrieval`": ("eval", "retrieval", self.work / "shards", *model),
        }
        for name, command in commands.items():
            yield name, process_cost([*PROGRAM, *command]).seconds

    def calls(self) -> Timings:
        with Index.open(self.index) as index:
            yield "`Index.search` by text", _median(index.search)
            yield "`Index.search` by picture", _median(lambda _: index.search(image=self.query))

    def endpoints(self) -> Timings:
        picture = base64.b64encode(self.query.read_bytes()).decode()
        with (
            running([*PROGRAM, "serve", "--index", self.index, "--port", 0]) as (_, port),
            closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
        ):

            def ask(path: str, **fields: object) -> None:
                body = json.dumps(fields) if fields else None
                connection.request("POST" if fields else "GET", path, body, {"Content-Type": "application/json"})
                with connection.getresponse() as answer:
                    if answer.read() and answer.status != 200:
                        raise RuntimeError(f"{path} answered {answer.status}")

            requests: dict[str, Callable[[str], None]] = {
                "`/api/search` by text": lambda text: ask("/api/search", text=text),
                "`/api/search` by picture": lambda _: ask("/api/search", image=picture),
                "`/knn-service`": lambda text: ask("/knn-service", text=f"{text}.", num_images=10, indice_name="index"),
                "`/api/classify`": lambda text: ask("/api/classify", image=picture, labels=[text, "a cat"]),
                "`/api/embed`, a text": lambda text: ask("/api/embed", texts=[f"the {text}"]),
                "`/api/pictures/ID`": lambda text: ask(f"/api/pictures/{1 + SUBJECTS.index(text)}"),
                "`/api/filters`": lambda _: ask("/api/filters"),
            }
            for name, request in requests.items():
                yield name, _median(request)


def _median(work: Callable[[str], object]) -> float:
    """Each round gets another text."""
    return statistics.median(seconds(partial(work, text)) for text in SUBJECTS[:ROUNDS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for generated photos and indexes")
    parser.add_argument("--model", default="fast")
    parser.add_argument("--count", type=int, default=100, help="pictures in the smaller library")
    parser.add_argument("--photos", nargs="+", default=example_pictures(), help="what the photos are cropped from")
    arguments = parser.parse_args()
    load_model(arguments.model).warm_up()
    counts = arguments.count, 10 * arguments.count
    small, large = (Library(arguments, count) for count in counts)
    print(f"| `{arguments.model}` | {counts[0]:,} pictures | {counts[1]:,} pictures |\n|---|---|---|")
    for part, unit, scale in ((Library.commands, "s", 1), (Library.calls, "ms", 1e3), (Library.endpoints, "ms", 1e3)):
        for (name, few), (_, many) in zip(part(small), part(large), strict=True):
            print(f"| {name} | {scale * few:.3g} {unit} | {scale * many:.3g} {unit} |", flush=True)


if __name__ == "__main__":
    main()
