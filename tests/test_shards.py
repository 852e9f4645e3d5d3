import gzip
import http.server
import json
import os
import pickle
import tarfile
import threading
from functools import partial

import pytest
import tiny
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmretrieval import Skips, UserError, pack
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.remote import remote_stamp
from mmretrieval.data.shards import read_shard
from mmretrieval.data.sources import read_samples
from mmretrieval.data.storage import read_bytes

JPEG = tiny.encoded(tiny.picture(0))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_fields_find_their_picture(mode, tmp_path):
    members = {
        "./a.v1.jpg": JPEG,
        "._a.v1.jpg": b"resource fork",
        "a.v2.JPG": JPEG + b"2",
        "b.image.png": JPEG,
        "a.v1.txt": "first\nsecond",
        "a.v2.cls": "3",
        "b.json": '{"caption": "from json", "url": "u"}',
        "orphan.txt": "no picture",
        "c.jpg": JPEG,
        "c.json": "{broken",
    }
    skips = Skips()
    samples = read_samples(tiny.write_tar(tmp_path / "odd #1.tar", members, mode), skips)
    assert [(sample.key, sample.captions, sample.label) for sample in samples] == [
        ("a.v1", ("first", "second"), None),
        ("a.v2", (), "3"),
        ("b.image", ("from json",), None),
    ]
    assert read_bytes(samples[1]) == JPEG + b"2"
    assert sorted(map(os.path.basename, skips.reasons)) == ["c.jpg", "orphan"]


def test_keys_may_repeat_across_shards(tmp_path):
    for name in range(5):
        tiny.write_colour_shard(tmp_path / f"{name}.tar", 3)
    assert len(read_samples(tmp_path, Skips())) == 15
    assert read_samples(f"{tmp_path}/{{0..4}}.tar", Skips()) == read_samples(tmp_path, Skips())


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "ran"))
    shard = tiny.write_tar(tmp_path / "s.tar", {"a.jpg": JPEG, "a.pyd": trap, "a.pkl": trap, "a.pth": trap})
    assert pack(shard, tmp_path / "out").train == 1
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A shard, and the offset at which each of its headers starts, with that of the end mark last."""
    shard = tiny.write_colour_shard(tmp_path_factory.mktemp("whole") / "whole.tar", 4)
    with tarfile.open(shard) as tar:
        return shard, [*(member.offset for member in tar), tar.offset]


@given(data=st.data(), damage=st.sampled_from(["cut", "cut at header", "bad header", "zeroed header", "cut gzip"]))
def test_a_damaged_shard_is_never_taken_for_a_short_one(whole, data, damage):
    shard, offsets = whole
    content = shard.read_bytes()
    header = data.draw(st.sampled_from(offsets[:-1]))
    packed = gzip.compress(content)
    damaged = {
        "cut": content[: data.draw(st.integers(0, offsets[-1]))],
        "cut at header": content[:header],
        "bad header": content[:header] + b"?" * 20 + content[header + 20 :],
        "zeroed header": content[:header] + bytes(512) + content[header + 512 :],
        "cut gzip": packed[: data.draw(st.integers(2, len(packed) - 1))],
    }
    shard.with_name("damaged.tar").write_bytes(damaged[damage])
    with pytest.raises(UserError, match=r"damaged\.tar is cut off or damaged"):
        read_samples(shard.with_name("damaged.tar"), Skips())


def test_stock_webdataset_reads_what_pack_writes(photos, tmp_path):
    rows = ["image,caption,label", *(f"{seed:02d}.jpg,number {seed},{'ab'[seed % 2]}" for seed in range(10))]
    for seed in (10, 11):
        (photos / f"{seed}.jpg").rename(photos / f"same.v{seed}.jpg")
        rows.append(f"same.v{seed}.jpg,number {seed},{'ab'[seed % 2]}")
    (photos / "list.csv").write_text("\n".join(rows))
    assert pack(photos / "list.csv", tmp_path / "out", shard_size=5).train == 12

    sizes = json.loads((tmp_path / "out/sizes.json").read_text())
    assert list(sizes.values()) == [5, 5, 2]
    stock = webdataset.WebDataset([str(tmp_path / "out" / name) for name in sizes], shardshuffle=False).decode("pil")
    assert {(text, label, image.size) for image, text, label in stock.to_tuple("jpg", "txt", "cls")} == {
        (f"number {seed}", seed % 2, (64, 48)) for seed in range(12)
    }
    ours, original = read_samples(tmp_path / "out", Skips()), read_samples(photos / "list.csv", Skips())
    assert {(s.captions, s.label, read_bytes(s)) for s in ours} == {
        (s.captions, s.label, read_bytes(s)) for s in original
    }


def test_pack_shrinks_turns_upright_and_skips(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    members = {
        "large.jpg": tiny.encoded(tiny.picture(0, (400, 200))),
        "turned.jpg": tiny.encoded(tiny.picture(1, (40, 20)), exif=exif),
        "broken.jpg": b"no",
    }
    report = pack(tiny.write_tar(tmp_path / "in.tar", members), tmp_path / "out", resize=50)
    assert list(map(os.path.basename, report.skipped)) == ["broken.jpg"]
    stock = webdataset.WebDataset(str(tmp_path / "out/train-000000.tar"), shardshuffle=False).decode("pil")
    assert {sample["__key__"]: sample["jpg"].size for sample in stock} == {"large": (100, 50), "turned": (20, 40)}


@pytest.mark.parametrize("seed", range(3))
def test_no_picture_is_in_both_parts(seed, photos, tmp_path):
    for file in list(photos.iterdir()):
        tiny.picture(int(file.stem)).save(file.with_stem(f"copy of {file.stem}"), comment="only the metadata differs")
    report = pack(photos, tmp_path / "out", val_fraction=0.25, seed=seed)
    train, val = (
        {read_picture(s).tobytes() for s in read_samples(tmp_path / part, Skips())} for part in ("out", "out/val")
    )
    assert (report.train, report.val, len(train), len(val)) == (18, 6, 9, 3)
    assert not train & val


def test_pack_keeps_long_foreign_names_and_leaves_out_cut_files(tmp_path):
    members = {"猫" * 70 + ".jpg": JPEG, "cut.jpg": JPEG[:-100], "cut.png": tiny.encoded(tiny.picture(0), "PNG")[:-100]}
    assert len(pack(tiny.write_tar(tmp_path / "in.tar", members), tmp_path / "out").skipped) == 2
    assert [sample.key for sample in read_samples(tmp_path / "out", Skips())] == ["猫" * 70]


def test_a_shard_behind_a_signed_redirect_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tiny.write_colour_shard(tmp_path / "s.tar", 2)
    fetches = []

    class Hub(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if "?" in self.path:
                fetches.append(self.command)
                return super().send_head()
            self.send_response(302)
            self.send_header("Location", f"{self.path}?signature={os.urandom(4).hex()}")
            return self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for _ in range(2):
            remote_stamp.cache_clear()  # As in a new process.
            assert len(list(read_shard(f"http://127.0.0.1:{server.server_port}/s.tar", Skips()))) == 2
        server.shutdown()
    assert fetches.count("GET") == 1


def test_pack_overwrites_nothing(photos):
    with pytest.raises(UserError, match="not empty"):
        pack(photos, photos)
    assert len(list(photos.iterdir())) == 12


def test_links_in_a_tar_of_a_folder_are_pictures(photos, tmp_path):
    (photos / "hard.jpg").hardlink_to(photos / "00.jpg")
    (photos / "soft.jpg").symlink_to("01.jpg")
    (photos / "outside.jpg").symlink_to(tmp_path / "elsewhere.jpg")
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(photos, "./photos")
    skips = Skips()
    found = {sample.key: read_bytes(sample) for sample in read_samples(tmp_path / "all.tar", skips)}
    assert (len(found), len(skips)) == (14, 1)
    assert (found["hard"], found["soft"]) == (found["00"], found["01"])
