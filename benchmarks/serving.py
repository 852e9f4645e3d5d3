"""`serve` on 100,000 vectors, side by side with open_clip and a flat FAISS search, and with a bare Gradio gallery."""

import argparse
import http.client
import json
import multiprocessing
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from index_data import draw, real_vectors
from photos import EIGHT_MEGAPIXELS, WEB_SIZE, make_photos
from playwright.sync_api import Browser, sync_playwright
from timing import medians, report, run_parts, running, seconds

from mmretrieval import Skips, load_model, update_index
from mmretrieval.data import embeddings
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Location, Sample
from mmretrieval.data.sources import read_samples
from mmretrieval.models.names import find_checkpoint
from mmretrieval.web.tabs.search import PAGE_SIZE
from mmretrieval.web.thumbnails import as_jpeg

PARTS = ("latency", "throughput", "endurance", "grid")
VECTORS = 100_000
CLIENTS = 16

# Playwright would start it in a session of its own, which is scheduled apart from the servers.
_CHROMIUM = (
    *("chromium", "--headless", "--no-sandbox", "--remote-debugging-port=0", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage", "about:blank"),
)
_GALLERY = """
import glob, sys, gradio as gr
with gr.Blocks(analytics_enabled=False, fill_width=True) as page:
    text, gallery = gr.Textbox(label="Search text"), gr.Gallery(columns=6, height=1400)
    text.submit(lambda _: sorted(glob.glob("*.jpg")), text, gallery)
page.launch()
"""
# Sets `taken` to the seconds from the next key press to the frame in which so many new pictures have loaded.
_STOPWATCH = """([selector, count]) => {
    const old = new Set([...document.querySelectorAll(selector)].map((image) => image.src));
    const isNew = (image) => image.complete && image.naturalWidth && !old.has(image.src);
    addEventListener("keydown", ({ timeStamp }) => {
        const look = () => [...document.querySelectorAll(selector)].filter(isNew).length >= count
            ? (window.taken = (performance.now() - timeStamp) / 1000) : requestAnimationFrame(look);
        look();
    }, { once: true, capture: true });
}"""


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work: Path = arguments.work.absolute()
        samples = read_samples(arguments.captions, Skips())
        self.captions = iter(dict.fromkeys(caption for sample in samples for caption in sample.captions))
        """No query is ever asked twice."""
        self.large = make_photos(arguments.photos, self.work / "large", 100, EIGHT_MEGAPIXELS)
        self.index = self.work / "serving.index"
        if not self.index.exists():
            self._build_index()

    @cached_property
    def vectors(self) -> np.ndarray:
        return draw(real_vectors(self.arguments.captioned, self.work / "captioned.npz")[0], VECTORS, seed=0)

    @cached_property
    def peer(self) -> Callable[[str], object]:
        import faiss
        import open_clip
        import torch

        name = f"local-dir:{find_checkpoint('fast').folder}"
        model, tokenizer = open_clip.create_model(name).eval(), open_clip.get_tokenizer(name)
        flat = faiss.IndexFlatIP(self.vectors.shape[1])
        flat.add(self.vectors)

        @torch.inference_mode()
        def search(text: str) -> object:
            return flat.search(model.encode_text(tokenizer([text]), normalize=True).numpy(), 10)

        search("a first query")
        return search

    def peer_seconds(self) -> float:
        return statistics.median(seconds(partial(self.peer, text)) for text in islice(self.captions, 8))

    def latency(self) -> None:
        with self._serving(self.index) as (_, port):
            times = medians(
                lambda: statistics.median(_ask(port, islice(self.captions, 40))), self.peer_seconds, rounds=5
            )
        report("A text query over HTTP, against open_clip and FAISS in one process", *(t * 1e3 for t in times), "ms")

    def throughput(self) -> None:
        with self._serving(self.index) as (_, port):
            times = medians(lambda: self._crowd(port, 320) / 320, self.peer_seconds, rounds=3)
        report(f"{CLIENTS} clients, against the same", *(1 / t for t in times), "queries/s")

    def endurance(self) -> None:
        index = self.work / "growing.index"
        shutil.rmtree(index, ignore_errors=True)
        shutil.copytree(self.index, index)
        photos = make_photos(self.arguments.photos, self.work / "web-1000", 1000, WEB_SIZE)
        peer, taken, megabytes = self.peer_seconds(), 0.0, []
        with self._serving(index) as (server, port), _adding(photos, index):
            before = _picture_count(port)
            for _ in range(10):
                taken += self._crowd(port, 1000)
                megabytes.append(_megabytes(server))
            added = _picture_count(port) - before
        peer = (peer + self.peer_seconds()) / 2
        report(f"10,000 requests with no error, while {added} photos were added", 10_000 / taken, 1 / peer, "queries/s")
        print(f"| The server's memory after each 1,000 | {', '.join(f'{m:.0f}' for m in megabytes)} MB | | |")

    def grid(self) -> None:
        ready_made = self.work / "thumbnails"
        ready_made.mkdir(exist_ok=True)
        for photo in sorted(self.large.iterdir())[:PAGE_SIZE]:
            (ready_made / photo.name).write_bytes(as_jpeg(photo, "thumbnail"))
        with (
            self._serving(self.index) as (_, port),
            running([sys.executable, "-u", "-c", _GALLERY], ready_made) as (_, gallery_port),
            running([*_CHROMIUM, f"--user-data-dir={self.work / 'chromium'}"]) as (_, browser_port),
            sync_playwright() as playwright,
        ):
            browser = playwright.chromium.connect_over_cdp(f"http://127.0.0.1:{browser_port}")
            ours = partial(_time_to_grid, browser, port, ".tile img", folder=self.large)
            peer = partial(_time_to_grid, browser, gallery_port, ".thumbnail-item img")

            def first_seen() -> float:
                for photo in self.large.iterdir():
                    photo.touch()  # The server's cache of thumbnails goes by the time of the last change.
                return ours()

            ours(), peer()
            cold, warm, gallery = medians(first_seen, ours, peer, rounds=3)
        what = f"Enter to {PAGE_SIZE} 8-megapixel photos, never shown before, against a gallery of thumbnails"
        report(what, cold * 1e3, gallery * 1e3, "ms")
        report("The same, when the server has shown them before", warm * 1e3, gallery * 1e3, "ms")

    def _build_index(self) -> None:
        folder = self.work / "vectors"
        folder.mkdir(exist_ok=True)
        samples = [Sample(f"/photos/{row // 1000}/{row}.jpg", Location("")) for row in range(VECTORS)]
        embeddings.write_part(folder, "0", samples, self.vectors, None)
        for source in (folder, self.large):
            update_index(source, self.index, model="fast", device="cpu")

    @contextmanager
    def _serving(self, index: Path) -> Iterator[tuple[psutil.Process, int]]:
        for file in filter(Path.is_file, (*index.rglob("*"), *self.large.iterdir())):
            file.read_bytes()  # Neither side is to wait for a disk.
        with running([sys.executable, "-m", "mmretrieval", "serve", "--index", index, "--port", "0"]) as server:
            _ask(server[1], islice(self.captions, 50))
            yield server

    def _crowd(self, port: int, requests: int) -> float:
        """The seconds that all the clients take for so many requests."""
        texts = list(islice(self.captions, requests))
        if len(texts) < requests:
            sys.exit("There are too few captions; give a source with 13,000 different ones.")
        shares = [texts[client::CLIENTS] for client in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            return seconds(lambda: list(pool.map(partial(_ask, port), shares)))


def _ask(port: int, texts: Iterator[str]) -> list[float]:
    """The seconds that each search takes. A wrong answer ends the benchmark."""

    def search(text: str) -> None:
        connection.request("POST", "/api/search", json.dumps({"text": text}), {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
        if len(answer.get("hits", ())) != 10:
            raise RuntimeError(answer)

    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        return [seconds(partial(search, text)) for text in texts]


def _megabytes(server: psutil.Process) -> float:
    """Of it and its children, without the files that they map, which the system can drop. Linux only."""
    uses = [process.memory_info() for process in (server, *server.children())]
    return sum(use.rss - use.shared for use in uses) / 1e6


def _picture_count(port: int) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/api/health")
        return json.load(connection.getresponse())["count"]


@contextmanager
def _adding(photos: Path, index: Path) -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=_add_photos, args=(photos, index))
    process.start()
    try:
        yield
        if not process.is_alive():
            raise RuntimeError("The updates stopped early.")
    finally:
        process.terminate()
        process.join()


def _add_photos(photos: Path, index: Path) -> None:
    """Brings the index up to date with four new photos, and again two seconds later."""
    model, inbox = load_model("fast", device="cpu"), index.with_name("inbox")
    shutil.rmtree(inbox, ignore_errors=True)
    inbox.mkdir()
    for batch in batched(sorted(photos.iterdir()), 4):
        for photo in batch:
            shutil.copy(photo, inbox)
        update_index(inbox, index, model=model)
        time.sleep(2)


def _time_to_grid(browser: Browser, port: int, images: str, folder: Path | None = None) -> float:
    """In a browser with nothing cached, and a window that shows the whole grid."""
    with browser.new_page(viewport={"width": 1500, "height": 1600}) as page:
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Search text").fill("a street with trees")
        if folder:  # The other pictures are only vectors.
            page.wait_for_selector(".tile")
            page.locator("[name=folder]").evaluate("(list, path) => list.add(new Option('', path, 1, 1))", str(folder))
        page.wait_for_timeout(700)
        page.evaluate(_STOPWATCH, [images, PAGE_SIZE])
        page.get_by_label("Search text").press("Enter")
        return page.wait_for_function("window.taken", polling=200).json_value()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for generated photos and indexes")
    parser.add_argument("--captioned", nargs="+", required=True, help="pictures to draw the vectors around")
    parser.add_argument("--captions", nargs="+", required=True, help="a source with 13,000 different captions")
    parser.add_argument("--photos", nargs="+", default=example_pictures(), help="what the photos are cropped from")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    run_parts(Benchmark(arguments), arguments.only)


if __name__ == "__main__":
    main()
