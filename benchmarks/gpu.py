"""Every GPU check and timing for encoding, from random weights and generated shards, with no network.

The exit status is not zero if a check fails. `--device cpu --pictures 64` tries the script itself without a GPU.
"""

import argparse
import json
import os
import sys
from collections import deque
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import safetensors.torch
import torch
import torchvision
import transformers
import webdataset
from photos import WEB_SIZE, make_photos
from timing import medians, report, seconds

from mmretrieval import Index, Skips, embed, load_model, pack, update_index
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.parallel import batched, core_count
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Sample
from mmretrieval.data.sources import read_samples
from mmretrieval.data.storage import read_bytes
from mmretrieval.encode.cpu.calibration import CHECK_TEXTS
from mmretrieval.encode.pixels import load_pixels

BATCH_SIZE = 256
DISTINCT_SHARDS = 2


def save_random_model(folder: Path) -> Path:
    """The architecture of `fast`."""
    folder.mkdir()
    config = {"model_cfg": open_clip.get_model_config("ViT-B-32-quickgelu")}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    weights = open_clip.create_model("ViT-B-32-quickgelu").state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return folder


def save_random_siglip(folder: Path) -> Path:
    """The architecture of `quality`, with a vocabulary of bytes."""
    names = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {name: number for number, name in enumerate(names)}
    text = {"vocab_size": len(names), "bos_token_id": 2, "eos_token_id": 1}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text)).save_pretrained(folder)
    transformers.GemmaTokenizer(vocab=vocabulary, merges=[], add_eos_token=True).save_pretrained(folder)
    transformers.SiglipImageProcessor().save_pretrained(folder)
    return folder


def make_shards(work: Path, pictures: int) -> Path:
    """Two shards a core, which is an even share for the peer's workers. Most are links to the first few."""
    count = 2 * core_count()
    size = max(1, pictures // count)
    photos = make_photos(example_pictures(), work / "photos", DISTINCT_SHARDS * size, WEB_SIZE)
    for photo in photos.glob("*.jpg"):
        photo.with_suffix(".txt").write_text(f"A photo of a brown dog with the number {photo.stem} on its collar.")
    shards = work / "shards"
    pack(photos, shards, shard_size=size)
    for number in range(DISTINCT_SHARDS, count):
        (shards / f"train-{number:06d}.tar").hardlink_to(shards / f"train-{number % DISTINCT_SHARDS:06d}.tar")
    return shards


def check(what: str, found: np.ndarray, expected: np.ndarray, *, mean: float, worst: float) -> bool:
    cosines = (found * expected).sum(axis=1)
    passed = bool(cosines.mean() >= mean and cosines.min() >= worst)
    print(f"{'ok    ' if passed else 'FAILED'} {what}: mean cosine {cosines.mean():.5f}, worst {cosines.min():.5f}")
    return passed


def check_vectors(folder: Path, samples: list[Sample], device: str) -> bool:
    reference, model = load_model(folder, device="cpu", exact=True), load_model(folder, device=device)
    exact = load_model(folder, device=device, exact=True)
    full_batch = samples * (BATCH_SIZE // len(samples) if device != "cpu" else 1)
    images, texts, together = (
        reference.encode_images(samples),
        reference.encode_texts(CHECK_TEXTS),
        model.encode_images(full_batch)[: len(samples)],
    )
    alone = np.concatenate([model.encode_images([sample]) for sample in samples])
    same, close = {"mean": 0.9999, "worst": 0.9999}, {"mean": 0.997, "worst": 0.97}
    return all(
        [
            check("--exact pictures, against the CPU", exact.encode_images(samples), images, **same),
            check("--exact text, against the CPU", exact.encode_texts(CHECK_TEXTS), texts, **same),
            check("default pictures, against the CPU", together, images, **close),
            check("default text, against the CPU", model.encode_texts(CHECK_TEXTS), texts, **close),
            check("pictures alone, against a batch", alone, together, **same),
        ]
    )


def check_index(folder: Path, shard: Path, index: Path, device: str) -> bool:
    count = update_index(shard, index, model=folder, device=device).count
    with Index.open(index, device=device) as opened:
        query = read_samples(shard, Skips())[1]
        passed = query.path in [hit.path for hit in opened.search(image=read_picture(query), top=3)]
    print(f"{'ok    ' if passed else 'FAILED'} a picture finds itself among {count:,}")
    return passed


def time_shards(folder: Path, shards: Path, device: str) -> None:
    model = load_model(folder, device=device)
    network, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}", device=device)
    on_gpu, count = device != "cpu", len(read_samples(shards, Skips()))

    def ours() -> None:
        model.encode_samples(read_samples(shards, Skips()), Skips())

    @torch.inference_mode()
    def peer() -> None:
        dataset = webdataset.WebDataset(sorted(map(str, shards.glob("*.tar"))), shardshuffle=False)
        dataset = dataset.decode("pil").to_tuple("jpg").map_tuple(transform)
        for [batch] in torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=core_count(), pin_memory=on_gpu):
            with torch.autocast(torch.device(device).type, enabled=on_gpu):
                network.encode_image(batch.to(device, non_blocking=True), normalize=True).cpu()

    times = medians(partial(seconds, ours), partial(seconds, peer), rounds=3)
    report("Shards to vectors, against open_clip's DataLoader loop", *(count / t for t in times), "pictures/s")


def time_stages(folder: Path, shards: Path, out: Path, device: str) -> None:
    """The slowest stage sets the pace."""
    model, samples = load_model(folder, device=device), read_samples(shards, Skips())
    tower, some = model._engine.image, samples[: len(samples) // 4]
    decode = partial(load_pixels, preprocess=model.spec.preprocess, tower=tower, total=None, in_workers=True)
    pixels = list(decode(samples[: tower.batch_size]))
    tower(pixels)
    stages = {
        "listing": (len(samples), partial(read_samples, shards, Skips())),
        "decoding": (len(some), lambda: deque(decode(some), maxlen=0)),
        "the tower": (8 * len(pixels), lambda: [tower(pixels) for _ in range(8)]),
        "decoding and the tower": (len(some), partial(model.encode_samples, some, Skips())),
        "`embed`, captions included": (len(samples), partial(embed, shards, out, model=model)),
    }
    for stage, (count, work) in stages.items():
        print(f"{folder.name}, {stage}: {count / seconds(work):,.0f} pictures/s", flush=True)


def try_decoding_on_the_card(samples: list[Sample], device: str) -> None:
    """The product decodes on the CPU. This shows what decoding on the card would gain, and how its pixels differ."""
    files = [torch.frombuffer(bytearray(read_bytes(sample)), dtype=torch.uint8) for sample in samples]
    decode = partial(torchvision.io.decode_jpeg, mode=torchvision.io.ImageReadMode.RGB, device=device)
    pairs = zip(decode(files[:32]), samples, strict=False)
    error = np.mean(
        [np.abs(card.permute(1, 2, 0).int().cpu().numpy() - read_picture(sample)).mean() for card, sample in pairs]
    )
    taken = seconds(lambda: [decode(batch)[-1].sum().item() for batch in batched(files, BATCH_SIZE)])
    print(f"Decoding on {device}: {len(files) / taken:,.0f} pictures/s, {error:.2f} of 255 from Pillow on average")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pictures", type=int, default=32_768)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        work, device = Path(name), arguments.device
        os.environ["MMRETRIEVAL_CACHE"] = str(work / "cache")
        folder, shards = save_random_model(work / "clip"), make_shards(work, arguments.pictures)
        samples = read_samples(shards, Skips())
        passed = check_vectors(folder, samples[:32], device)
        passed &= check_vectors(save_random_siglip(work / "siglip"), samples[:4], device)
        passed &= check_index(folder, shards / "train-000000.tar", work / "index", device)
        time_shards(folder, shards, device)
        for name in ("clip", "siglip"):
            time_stages(work / name, shards, work / f"{name}-vectors", device)
        try_decoding_on_the_card(samples[:4096], device)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
