import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from libraries import clustered, paths, write_vectors
from PIL import ExifTags, Image

from mmretrieval import UserError, update_index
from mmretrieval.index import exact
from mmretrieval.index.dates import date_taken
from mmretrieval.index.filters import Filter
from mmretrieval.index.reader import Reader

QUERY = clustered(1, seed=5)[0][0]
ROWS = {
    "/lib/2019/a.jpg": {"taken": "2019-06-30 23:59:59", "stars": 5, "who": ["ann", "bo"], "label": "cat"},
    "/lib/2019/trip/b.jpg": {"taken": "2019:07:01 00:00:00", "stars": 3, "who": ["bo"], "price": 2.5},
    "/lib/20190/c.jpg": {"taken": "2020-01-01", "price": float("nan"), "sold": True},
    "/lib/100%_é/d.jpg": {"taken": "0000:00:00 00:00:00", 'o"dd.näme': "x' OR 1 --", "sold": False},
}


@pytest.fixture(scope="module")
def reader(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filters")
    columns = {name: [row.get(name) for row in ROWS.values()] for row in ROWS.values() for name in row}
    write_vectors(folder / "out", clustered(4)[0], image_path=list(ROWS), **columns)
    update_index(folder / "out", folder / "index", model=model)
    return Reader(folder / "index")


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        (Filter(), "abcd"),
        (Filter("/"), "abcd"),
        (Filter("/lib/2019"), "ab"),
        (Filter("/lib/2019/trip/../"), "ab"),
        (Filter("trip"), "b"),
        (Filter("/trip"), ""),
        (Filter("100%_é"), "d"),
        (Filter(since="2019"), "abc"),
        (Filter(until="2019"), "ab"),
        (Filter(until="2019-06-30"), "a"),
        (Filter(since="2019-07", until="2019"), "b"),
        (Filter(where={"stars": "5"}), "a"),
        (Filter(where={"price": "2.50"}), "b"),
        (Filter(where={"price": "nan"}), ""),
        (Filter(where={"who": "bo"}), "ab"),
        (Filter(where={"who": "bo", "stars": "3"}), "b"),
        (Filter(where={"sold": "true"}), "c"),
        (Filter(where={"label": "cat"}), "a"),
        (Filter(where={'o"dd.näme': "x' OR 1 --"}), "d"),
        (Filter(where={"stars": "9" * 30}), ""),
        (Filter("/lib/20190", where={"who": "bo"}), ""),
    ],
)
def test_filters(filter, expected, reader):
    found = paths(reader.snapshot().nearest(QUERY, 10, filter=filter))
    assert "".join(sorted(Path(path).stem for path in found)) == expected
    assert found == [path for path in paths(reader.snapshot().nearest(QUERY, 10)) if path in found]
    assert reader.snapshot().live_rows(filter).tolist() == ["abcd".index(name) for name in expected]
    assert [copies[0].row for copies in reader.snapshot().first(1, filter=filter)] == reader.snapshot().live_rows(
        filter
    )[:1].tolist()


@pytest.mark.parametrize(
    "bad",
    [
        *({"since": day} for day in ("19", "2019-6", "2019-02-30", "yesterday", "2019\n", 2019)),
        *({"since": "2020", "until": "2019-12"}, {"folder": " "}, {"folder": "a\0"}, {"where": {"": "a"}}),
    ],
)
def test_bad_filters_are_refused(bad):
    with pytest.raises(UserError):
        Filter(**bad)


def test_digests_narrow_a_search(reader):
    everything = reader.snapshot().nearest(QUERY, 4)
    first, second, *_ = (copies[0].digest for _, copies in everything)
    assert reader.snapshot().nearest(QUERY, 2, without=[first]) == everything[1:3]
    assert paths(reader.snapshot().nearest(QUERY, 4, within=[first, second, b"unknown"], without=[first])) == paths(
        everything[1:2]
    )
    assert reader.snapshot().nearest(QUERY, 4, within=[]) == []


def test_folders_start_at_the_common_one(reader):
    assert reader.snapshot().folders() == {
        "/lib": 4,
        "/lib/100%_é": 1,
        "/lib/2019": 2,
        "/lib/2019/trip": 1,
        "/lib/20190": 1,
    }


def dated(kind, **times):
    exif = Image.Exif()
    for name, value in times.items():
        (exif if name == "DateTime" else exif.get_ifd(ExifTags.IFD.Exif))[ExifTags.Base[name]] = value
    return tiny.encoded(tiny.picture(0), kind, exif=exif.tobytes())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
def test_the_date_taken_beats_the_date_edited(kind):
    assert date_taken(b"loads the HEIF plugin") is None
    both = dated(kind, DateTimeOriginal="2019:06:30 14:05:00", DateTime="2024:01:01 00:00:00")
    assert date_taken(both) == "2019-06-30T14:05:00"
    assert date_taken(dated(kind, DateTimeOriginal="0000:00:00 00:00:00")) is None


def test_only_copies_that_pass_are_returned(photos, model, tmp_path):
    for name in ("cats", "dogs"):
        (photos / name).mkdir()
    (photos / "cats/a.jpg").write_bytes(dated("JPEG", DateTime="2019:06:30 14:05:00"))
    shutil.copy(photos / "cats/a.jpg", photos / "dogs/b.jpg")
    (photos / "metadata.jsonl").write_text(json.dumps({"file_name": "03.jpg", "Taken": "1970-05-01"}))
    update_index(photos, tmp_path / "index", model=model)
    reader = Reader(tmp_path / "index")
    [(_, both)] = reader.snapshot().nearest(QUERY, 5, filter=Filter(since="2019"))
    assert [(entry.sample.label, entry.taken) for entry in both] == [
        (name, "2019-06-30T14:05:00") for name in ("cats", "dogs")
    ]
    assert reader.snapshot().nearest(QUERY, 5, filter=Filter(where={"label": "dogs"}))[0][1] == both[1:]
    assert paths(reader.snapshot().nearest(QUERY, 5, filter=Filter(until="1970"))) == [str(photos / "03.jpg")]


def test_every_finite_float16_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.tile(halves[np.isfinite(halves)], 3).reshape(-1, 31)
    assert exact.as_float32(halves).tobytes() == halves.astype(np.float32).tobytes()


@given(
    arrays(np.float16, st.tuples(st.integers(0, 30), st.just(4)), elements=st.floats(-1, 1, width=16)),
    st.integers(1, 40),
)
def test_exact_search_is_a_stable_sort_of_dot_products(vectors, k):
    query = np.array([0.5, -0.5, 0.5, 0.5], np.float32)
    scores = exact.cosines(vectors, query)
    np.testing.assert_allclose(scores, vectors.astype(np.float64) @ query, atol=1e-6)
    assert exact.best(scores, np.arange(len(scores)), k)[1].tolist() == np.argsort(-scores, kind="stable")[:k].tolist()
