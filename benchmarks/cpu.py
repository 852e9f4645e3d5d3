"""Indexing and searching on a CPU, side by side with rclip, OpenVINO and transformers on the same weights."""

import argparse
import os
import shutil
import sys
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from photos import EIGHT_MEGAPIXELS, WEB_SIZE, make_photos
from PIL import Image
from rclip_peer import Rclip, export_towers
from timing import Cost, medians, process_cost, report, run_parts, seconds

from mmretrieval import load_model, update_index
from mmretrieval.data import embeddings
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.parallel import batched, map_ahead
from mmretrieval.data.sample import Location, Sample
from mmretrieval.encode.engines import CheckpointEngine
from mmretrieval.models.names import find_checkpoint

COMMAND = Path(sys.executable).with_name("mmretrieval")
QUERY = "a dog running along a beach"
PARTS = ("tower", "index", "quality", "search", "memory")


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work: Path = arguments.work.absolute()
        for preset in ("fast", "quality"):
            load_model(preset, device="cpu").warm_up()

    @cached_property
    def rclip(self) -> Rclip:
        return Rclip(self.arguments.rclip_python, self.work / "rclip")

    def web_photos(self, count: int) -> Path:
        return make_photos(self.arguments.photos, self.work / f"web-{count}", count, WEB_SIZE)

    def our_index(self, photos: Path) -> Cost:
        index = self.work / "index"
        shutil.rmtree(index, ignore_errors=True)
        return process_cost([COMMAND, "index", photos, "--index", index, "--model", "fast", "--device", "cpu"])

    def tower(self) -> None:
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
        import openvino

        core, pixels = openvino.Core(), np.random.default_rng(0).integers(0, 256, (160, 224, 224, 3), np.uint8)
        precision = "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"
        graph = core.read_model(export_towers(self.work / "rclip"))
        graph.reshape([16, 3, 224, 224])
        settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "THROUGHPUT"}
        queue = openvino.AsyncInferQueue(core.compile_model(graph, "CPU", settings))
        floats = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / np.float32(255))
        tower = CheckpointEngine(find_checkpoint("fast"), "cpu", exact=False, int8=True).image

        def ours() -> None:
            list(map_ahead(tower, batched(pixels, tower.batch_size)))

        def peer() -> None:
            for batch in np.split(floats, len(floats) // 16):
                queue.start_async([batch])
            queue.wait_all()

        times = medians(partial(seconds, ours), partial(seconds, peer), rounds=3)
        report(
            f"`fast` picture tower, against OpenVINO in {precision}", *(len(pixels) / t for t in times), "pictures/s"
        )

    def index(self) -> None:
        large = make_photos(self.arguments.large_photos, self.work / "large", 100, EIGHT_MEGAPIXELS)
        for what, photos in (("1,000 web-size", self.web_photos(1000)), ("100 8-megapixel", large)):
            peer, ours = self.rclip.index(photos), self.our_index(photos)
            search = process_cost([COMMAND, "search", QUERY, "--index", self.work / "index"])  # As rclip does one.
            report(f"`index`, {what} photos, against rclip", ours.seconds + search.seconds, peer.seconds, "s")
            report("The same, peak memory", ours.megabytes, peer.megabytes, "MB")

    def quality(self) -> None:
        import torch
        from transformers import AutoImageProcessor, AutoModel

        files, folder = sorted(self.web_photos(1000).iterdir())[:64], find_checkpoint("quality").folder
        model = load_model("quality", device="cpu")
        network, processor = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)

        @torch.inference_mode()
        def peer(files: list[Path]) -> None:
            for batch in batched(files, 16):
                network.get_image_features(**processor(list(map(Image.open, batch)), return_tensors="pt"))

        model.encode_images(files[:4]), peer(files[:4])
        times = seconds(partial(model.encode_images, files)), seconds(partial(peer, files))
        report("`quality`, photos to vectors, against transformers", *(len(files) / t for t in times), "pictures/s")

    def search(self) -> None:
        empty = self.work / "empty"
        empty.mkdir(parents=True, exist_ok=True)
        for preset, count in (("fast", 1000), ("fast", 100_000), ("quality", 100_000)):
            self.rclip.hold(empty, _unit_vectors(count, 512))
            command = [COMMAND, "search", QUERY, "--index", self._index_of_vectors(preset, count)]
            times = medians(
                lambda command=command: process_cost(command).seconds,
                lambda: self.rclip.search(empty, QUERY).seconds,
                rounds=9,
            )
            report(f"`search` with `{preset}`, {count:,} pictures, against rclip", *times, "s")

    def memory(self) -> None:
        few, many = (self.our_index(self.web_photos(count)) for count in (1000, 10_000))
        report("Peak memory of `index`, 10,000 photos against 1,000", many.megabytes, few.megabytes, "MB")

    def _index_of_vectors(self, preset: str, count: int) -> Path:
        """Starting the process takes far longer than the search does, so the vectors can be random."""
        model, folder = load_model(preset), self.work / f"vectors-{preset}-{count}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        samples = [Sample(f"/photos/{row}.jpg", Location("")) for row in range(count)]
        embeddings.write_part(folder, "0", samples, _unit_vectors(count, model.dimension), None)
        update_index(folder, folder / "index", model=model)
        return folder / "index"


def _unit_vectors(count: int, dimension: int) -> np.ndarray:
    vectors = np.random.default_rng(0).standard_normal((count, dimension), dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rclip-python", type=Path, required=True, help="the Python of an environment with rclip 3.3")
    parser.add_argument("--work", type=Path, required=True, help="a folder for generated photos and indexes")
    parser.add_argument("--photos", nargs="+", default=example_pictures(), help="what web-size photos are cropped from")
    parser.add_argument("--large-photos", nargs="+", default=example_pictures(), help="the same for 8 megapixels")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    run_parts(Benchmark(arguments), arguments.only)


if __name__ == "__main__":
    main()
