import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

from mmretrieval import Index, Model, UserError, load_model, update_index
from mmretrieval.data.examples import example_pictures
from mmretrieval.encode.subjects import SUBJECTS, Subjects, load_subjects
from mmretrieval.models.additions import Additions
from mmretrieval.search import matching


@pytest.fixture
def folder(photos, model, tmp_path):
    update_index(photos, tmp_path / "index", model=model)
    return tmp_path / "index"


@pytest.fixture
def index(folder, model):
    with Index.open(folder, model=model) as opened:
        yield opened


def names(hits):
    return [Path(hit.path).name for hit in hits]


def assert_scores(hits, model, files, query):
    expected = model.encode_images(files) @ (query / np.linalg.norm(query))
    assert {hit.path: hit.score for hit in hits} == pytest.approx(
        dict(zip(map(str, files), expected, strict=True)), abs=2e-3
    )
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_a_mix_is_the_weighted_sum_of_its_terms(index, model, photos):
    first, second, *rest = sorted(photos.iterdir())
    red, blue, green = model.encode_texts(["red", "blue", "green"])
    liked, avoided, drawn = model.encode_images([first, second, tiny.picture(70)])
    hits = index.search(
        "red",
        image=first,
        like=[("blue", 2), (tiny.picture(70), 3), 7 * green, " "],
        avoid=["green", (second, 2)],
        top=99,
    )
    assert_scores(hits, model, rest, red + 2 * blue + 0.5 * green + 0.4 * (liked + 3 * drawn - avoided))
    assert hits.good_match is None


def test_a_single_term_needs_no_list(index, model):
    vector = model.encode_texts(["red"])[0]
    expected = names(index.search("red"))
    for like in ("red", ("red", 2), vector, [vector], [(vector.tolist(), 1e-9)], [("blue", 0), "red"], iter(["red"])):
        assert names(index.search(like=like)) == expected


def test_the_query_picture_and_its_copies_are_left_out(index, folder, model, photos, tmp_path):
    shutil.copy(photos / "03.jpg", photos / "copy.jpg")
    outside = shutil.copy(photos / "03.jpg", tmp_path / "outside.jpg")
    update_index(photos, folder)
    vector = model.encode_images([outside])[0]
    [hit] = index.search(vector=vector, top=1)
    assert sorted(map(os.path.basename, (hit.path, *hit.copies))) == ["03.jpg", "copy.jpg"]
    others = [file for file in sorted(photos.iterdir()) if file.name not in ("03.jpg", "copy.jpg")]
    for image, told in ((hit, False), (str(photos / "copy.jpg"), False), (outside, True), (outside.read_bytes(), True)):
        hits = index.search(image=image, top=99)
        assert_scores(hits, model, others, vector)
        assert [hit.path in notice for notice in hits.notices] == [True] * told
    assert index.hit(hit.id).copies == hit.copies
    assert index.hit(999) is None


@pytest.mark.parametrize(
    "query",
    [
        {"avoid": ["red"]},
        {"like": [("red", -1)]},
        {"like": [("red", float("nan"))]},
        {"text": "red", "avoid": [("red", 2)]},
        {"vector": ["a"] * 32},
        {"vector": [np.inf] * 32},
        {"like": [Path("nowhere.jpg")]},
        {"text": "red", "tags": ["unknown"]},
        {"text": "red", "since": "June"},
    ],
)
def test_meaningless_searches_are_refused(query, index):
    with pytest.raises(UserError):
        index.search(**query)


def test_the_command_line_mixes_and_filters(run, index, folder, photos, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2019:06:30 14:05:00"
    (photos / "trip").mkdir()
    tiny.picture(40).save(photos / "trip" / "dated^2", "JPEG")
    tiny.picture(41).save(photos / "trip" / "dated.jpg", exif=exif)
    update_index([photos, tiny.write_colour_shard(tmp_path / "colours.tar", 8)], folder)

    def found(*flags):
        return [Path(hit["path"]).name for hit in json.loads(run("search", *flags, "--index", folder, "--json").out)]

    mixed = index.search("a b^2", like=[(photos / "01.jpg", 0.5), ("blue", 3)], avoid=[photos / "02.jpg", "green"])
    flags = (
        "--image",
        f"{photos}/01.jpg^.5",
        "--like",
        "blue^3",
        "--avoid",
        "green",
        "--avoid-image",
        photos / "02.jpg",
    )
    assert found("a", "b^2", *flags) == names(mixed)
    assert len(found("--image", photos / "trip" / "dated^2")) == 10
    assert (
        found("red", "--folder", photos / "trip")
        == found("red", "--since", "2019-06", "--until", "2019")
        == ["dated.jpg"]
    )
    assert found("red", "--where", "label=2") == ["00002.jpg"]
    assert [hit.taken for hit in index.browse(5, since="2019")] == ["2019-06-30T14:05:00"]
    assert run("search", "red", "--until", "2018", "--index", folder)[1:] == ("", "No picture passes the filters.\n")
    assert "label=cat" in run("search", "red", "--where", "cat", "--index", folder).err


def test_a_picture_may_be_indexed_in_the_middle_of_its_search(index, folder, photos):
    def terms():
        tiny.picture(60).save(photos / "late.jpg")
        update_index(photos, folder)
        yield photos / "late.jpg"

    assert len(index.search(like=terms(), top=99)) == 12


def test_a_picture_finds_captions(run, model, folder, photos, tmp_path, monkeypatch):
    flags = ("search", "--captions", "--image", photos / "00.jpg", "--index", folder, "--top", 99, "--json")
    assert "has a caption" in run(*flags).err
    update_index(tiny.write_colour_shard(tmp_path / "colours.tar", 16), folder)
    captions = [form.format(colour) for colour in tiny.COLOURS for form in ("a {} picture", "something {}")]
    scores = model.encode_texts(captions) @ model.encode_images([photos / "00.jpg"])[0]
    hits = json.loads(run(*flags).out)
    assert [hit["score"] for hit in hits] == pytest.approx(sorted(scores, reverse=True), abs=2e-3)
    assert {hit["caption"]: hit["score"] for hit in hits} == pytest.approx(
        dict(zip(captions, scores, strict=True)), abs=2e-3
    )

    monkeypatch.delattr(Model, "encode_texts")  # They are in the cache now.
    own = tmp_path / "colours.tar" / "00002.jpg"
    nearby = Index.open(folder).search_captions(own, 2, candidates=2)
    assert {(hit.caption, hit.path) for hit in nearby} == {("a blue picture", str(own)), ("something blue", str(own))}


def test_fit_is_a_standard_score_for_a_text_as_specific_as_the_subjects():
    random = np.random.default_rng(0)
    offsets, pictures = random.normal(size=(50, 16)), random.normal(size=(7, 16))
    offsets /= np.linalg.norm(offsets, axis=1, keepdims=True)
    centre = random.normal(size=16)
    vectors = centre + np.vstack([offsets, -offsets])
    cosines = pictures @ vectors.T
    standard = (cosines - cosines.mean(axis=1, keepdims=True)) / cosines.std(axis=1, keepdims=True)
    np.testing.assert_allclose(Subjects(vectors).fit(pictures, vectors), standard, atol=1e-4)
    np.testing.assert_allclose(Subjects(vectors).fit(pictures, centre + 3 * offsets), standard[:, :50], atol=1e-4)


def test_a_search_says_when_nothing_fits(index, model, photos, monkeypatch):
    best = model.encode_images([hit.path for hit in index.search("red", top=matching.JUDGED)])
    fit = load_subjects(model).fit(best, model.encode_texts(["red"])).max()
    for needed, good in ((fit - 0.05, True), (fit + 0.05, False)):
        monkeypatch.setattr(matching, "needed_fit", lambda _, needed=needed: needed)
        hits = index.search("red", top=1)
        assert (len(hits), hits.good_match, hits.notices) == (1, good, [] if good else [matching.NO_MATCH])
    index.mark("red", hits[0], True)
    assert index.search("red").good_match


def test_examples_are_the_subjects_that_the_pictures_show():
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
    subjects = Subjects(vectors[: len(SUBJECTS)])
    assert matching.example_queries(subjects, vectors[[5, 9, 9]], 6) == [SUBJECTS[9], SUBJECTS[5]]
    assert matching.example_queries(subjects, vectors[:0], 6) == []


def test_a_model_that_reads_no_text_still_searches_by_picture(clip_folder, photos, tmp_path):
    Additions(answers_text=False).write(shutil.copytree(clip_folder, tmp_path / "model"))
    update_index(photos, tmp_path / "index", model=tmp_path / "model", exact=True)
    index = Index.open(tmp_path / "index", exact=True)
    assert index.example_queries(3) == []
    assert len(index.search(image=photos / "00.jpg", top=99)) == 11
    assert index.duplicates() == []


@pytest.mark.pretrained
def test_the_fast_model_knows_what_the_sample_photos_lack(tmp_path):
    model = load_model("fast", exact=True)  # Building its engine would take longer than this test.
    update_index(example_pictures()[:10], tmp_path / "index", model=model)
    index = Index.open(tmp_path / "index", model=model)
    present = ("cat", "an astronaut in an orange suit", "espresso")
    absent = ("two children building a snowman", "a football match", "a red double-decker bus")
    assert [index.search(text).good_match for text in (*present, *absent)] == [True] * 3 + [False] * 3
    assert all(index.search(text).good_match for text in index.example_queries(6))
