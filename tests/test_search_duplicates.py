import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mmretrieval import Index, UserError, update_index
from mmretrieval.data.examples import example_pictures
from mmretrieval.data.pictures import read_picture
from mmretrieval.search import pairs
from mmretrieval.search.duplicates import ALIKE
from mmretrieval.search.likeness import likeness, miniature

CAT = read_picture(example_pictures()[1])


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


def alike(first, second):
    return likeness(miniature(first)[None], miniature(second)[None])[0] >= ALIKE


@given(st.lists(st.floats(0, 0.06), min_size=4, max_size=4), st.floats(0.3, 1.2), st.integers(30, 95))
def test_cropped_resized_and_recompressed_copies_are_alike(rim, scale, quality):
    left, top, right, bottom = np.array(rim) * (CAT.size * 2)
    copy = CAT.crop((left, top, CAT.width - right, CAT.height - bottom))
    assert alike(CAT, tiny.encoded(ImageOps.scale(copy, scale), quality=quality))


def test_other_pictures_are_not_alike():
    blank = Image.new("RGB", (60, 60), "red")
    others = [ImageOps.mirror(CAT), CAT.rotate(8), Image.merge("RGB", CAT.split()[::-1]), tiny.picture(0), blank]
    assert not any(alike(CAT, other) for other in others)
    assert alike(blank, tiny.encoded(blank))
    assert not alike(blank, Image.new("RGB", (60, 60), "blue"))


@given(st.integers(0, 60), st.floats(0.1, 0.95), st.integers(0, 99))
def test_small_sets_give_each_vectors_true_neighbours(count, least, seed):
    random = np.random.default_rng(seed)
    vectors = unit(random.normal(size=(80, 4)))
    rows = np.sort(random.permutation(80)[:count])
    cosines = vectors[rows].astype(np.float32) @ vectors[rows].astype(np.float32).T
    np.fill_diagonal(cosines, -1)
    nearest = np.argsort(-cosines)[:, : pairs.NEIGHBOURS]
    expected = {(min(a, b), max(a, b)) for a in range(count) for b in nearest[a] if cosines[a, b] >= least}
    found, scores = pairs.near_pairs(vectors, rows, least)
    assert sorted(map(tuple, found)) == sorted(expected)
    np.testing.assert_allclose(scores, cosines[tuple(found.T)], atol=1e-5)


def test_cells_find_the_copies_among_many(monkeypatch):
    monkeypatch.setattr(pairs, "_ALL_WITH_ALL", 100)
    monkeypatch.setattr(pairs, "_SCORES_AT_ONCE", 5000)
    random = np.random.default_rng(0)
    originals = random.normal(size=(1500, 64))
    vectors = unit(np.vstack([originals, originals[:500] + 0.2 * random.normal(size=(500, 64))]))
    found, _ = pairs.near_pairs(vectors, np.arange(2000), 0.9)
    assert (found[:, 1] - found[:, 0] == 1500).all()
    assert len(found) >= 490


def test_duplicates_groups_copies_and_deletes_nothing(run, model, photos, tmp_path):
    folder = tmp_path / "index"
    CAT.save(photos / "cat.png")
    CAT.crop((8, 5, 440, 290)).resize((200, 130)).save(photos / "cat small.jpg", quality=60)
    shutil.copy(photos / "cat.png", photos / "cat again.png")
    shutil.copy(photos / "03.jpg", photos / "03 copy.jpg")
    update_index(photos, folder, model=model)
    before = sorted(photos.iterdir())
    groups = json.loads(run("duplicates", "--index", folder, "--json").out)
    assert [sorted(Path(hit["path"]).name for hit in group) for group in groups] == [
        ["cat again.png", "cat small.jpg", "cat.png"],
        ["03 copy.jpg", "03.jpg"],
    ]
    assert sorted(photos.iterdir()) == before

    index = Index.open(folder)
    assert [len(group) for group in index.duplicates(0.01)] == [16]
    assert index.duplicates(folder="elsewhere") == []
    shutil.rmtree(photos)
    outcome = run("duplicates", "--index", folder)
    assert "03 copy.jpg" in outcome.out
    assert "could not be read" in outcome.err
    assert "are missing or have changed" in outcome.err
    with pytest.raises(UserError, match="no cosine"):
        index.duplicates(95)
