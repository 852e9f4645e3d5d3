"""What `embed --ray` costs beside one process, on this machine, and what its output weighs."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from photos import WEB_SIZE, make_photos
from timing import report, seconds

from mmretrieval import embed, load_model, pack
from mmretrieval.data.examples import example_pictures
from mmretrieval.encode.cluster import embed_on_ray
from mmretrieval.files import size_on_disk

SHARDS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fast")
    parser.add_argument("--pictures", type=int, default=800)
    arguments = parser.parse_args()
    count, model = arguments.pictures, load_model(arguments.model)
    model.warm_up()
    with TemporaryDirectory() as name:
        work, on_ray = Path(name), partial(embed_on_ray, model=arguments.model)
        photos = sorted(make_photos(example_pictures(), work / "photos", count, WEB_SIZE).iterdir())
        for photo in photos:
            photo.with_suffix(".txt").write_text(f"A photo of a brown dog with the number {photo.stem} on its collar.")
        pack(photos, work / "shards", shard_size=-(-count // SHARDS))
        pack(photos[:1], work / "one")

        start = seconds(partial(on_ray, work / "one", work / "started"))
        together = seconds(partial(on_ray, work / "shards", work / "together")) - start
        alone = seconds(partial(embed, work / "shards", work / "alone", model=model))
        print(f"Starting and stopping a local Ray and its worker: {start:.1f} s")
        report("Captioned shards after that, against one process", count / together, count / alone, "pictures/s")
        for kind in ("img_emb", "text_emb", "metadata"):
            print(f"{kind}: {size_on_disk(work / 'together' / kind) / count:,.0f} bytes a picture")


if __name__ == "__main__":
    main()
