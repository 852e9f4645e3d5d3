"""Marks and tags."""

# ruff: noqa: F811 - the fixtures are imported

import csv
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from test_search import assert_scores, folder, index, names  # noqa: F401

from mmretrieval import Index, UserError, classify, load_model, update_index
from mmretrieval.data.storage import read_bytes
from mmretrieval.encode.subjects import load_subjects
from mmretrieval.index.notes import Notes
from mmretrieval.index.rewrite import change_model
from mmretrieval.search.marks import _triplets

LABELS = ["red", "green", "blue"]


def test_marks_refine_their_own_search_and_outlive_a_move(index, folder, model, photos):
    before = index.search("a red car", top=99)
    assert not (folder / "notes.sqlite").exists()
    for place, good in ((0, False), (5, True), (6, True), (7, True), (7, None)):
        index.mark(" A red  car", before[place], good)
    assert index.marks("a red car") == {before[0].id: False, before[5].id: True, before[6].id: True}
    assert names(index.search("a red car", top=99, marks=False)) == names(before)
    assert len(index.search("a blue car", top=99)) == 12

    bad, *good = model.encode_images([before[place].path for place in (0, 5, 6)])
    query = model.encode_texts(["a red car"])[0] + 0.5 * np.mean(good, axis=0) - 0.25 * bad
    moved = photos.rename(photos.with_name("moved"))
    update_index(moved, folder)
    assert_scores(index.search("a red car", top=99), model, [moved / name for name in names(before[1:])], query)


def test_an_open_index_follows_a_change_of_model_and_keeps_its_marks(folder, model, clip_folder):
    index = Index.open(folder, model=model, exact=True)
    bad, *rest = index.browse(99)
    index.mark("red", bad, False)
    other = load_model(clip_folder, exact=True)
    change_model(folder, other)
    query = other.encode_texts(["red"])[0] - 0.25 * other.encode_images([bad.path])[0]
    assert_scores(index.search("red", top=99), other, [hit.path for hit in rest], query)


def test_a_picture_has_marks_however_it_is_given(index, photos):
    query, bad = index.browse(2)
    index.mark(query, bad.id, False)
    for image in (query, query.path, Path(query.path).read_bytes()):
        assert {hit.id for hit in index.browse(99)} - {hit.id for hit in index.search(image=image, top=99)} == {
            query.id,
            bad.id,
        }
    for mistake in ((query, query), (" ", bad), ("red", 999)):
        with pytest.raises(UserError):
            index.mark(*mistake, True)


def test_marks_become_triplets_with_their_pictures(run, index, folder, photos, tmp_path):
    command = ("marks", "--index", folder, "--out", tmp_path / "out")
    assert "both a good and a bad" in run(*command).err
    shard = tiny.write_colour_shard(tmp_path / "colours.tar", 2)
    update_index(shard, folder)
    a, b, gone = index.browse(3)
    c, d = index.browse(2, folder=str(shard))
    text = '=cmd("é", 1)'
    for mark in ((text, a, True), (text, c, False), (text, gone, False), (d, b, True), (d, a, False), ("x", a, True)):
        index.mark(*mark)
    content = {read_bytes(index.sample(hit.id)): hit for hit in (a, b, c, d)}
    Path(gone.path).write_bytes(b"another file")

    outcome = run(*command)
    assert "Wrote 2 triplets" in outcome.out
    assert gone.path in outcome.err
    rows = [json.loads(line) for line in (tmp_path / "out/triplets.jsonl").read_text().splitlines()]
    pictures = {f"pictures/{file.name}": content[file.read_bytes()] for file in (tmp_path / "out/pictures").iterdir()}
    assert [[row["query"], *(pictures.get(row[key]) for key in ("query_image", "good", "bad"))] for row in rows] == [
        [text, None, a, c],
        [None, d, b, a],
    ]
    assert "not empty" in run(*command).err


@given(st.integers(0, 30), st.integers(0, 30))
def test_triplets_use_every_mark_and_grow_no_faster(good, bad):
    marks = {bytes([number]): number < good for number in range(good + bad)}
    pairs = [(row["good"], row["bad"]) for row in _triplets("text", marks, {key: key[0] for key in marks})]
    assert len(set(pairs)) == len(pairs) == max(good, bad) * min(good, bad, 8)
    assert all(first < good <= second for first, second in pairs)
    assert not pairs or {number for pair in pairs for number in pair} == set(range(good + bad))


def test_notes_take_many_writers_and_refuse_what_they_cannot_read(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: Notes(tmp_path).set_mark("a", bytes([number]), True), range(12)))
    notes = Notes(tmp_path)
    assert (len(notes.marks("a")), notes.marks(b"a")) == (12, {})
    with closing(sqlite3.connect(tmp_path / "notes.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="format 99"):
        notes.marks("a")
    (tmp_path / "notes.sqlite").write_bytes(b"garbage" * 100)
    with pytest.raises(UserError, match="Cannot read"):
        notes.marks("a")
    with pytest.raises(UserError, match="Cannot write"):
        Notes(tmp_path / "missing").set_mark("a", b"b", True)


def test_stored_vectors_classify_as_their_pictures_do(index, folder, model, photos):
    shutil.copy(photos / "00.jpg", photos / "copy.jpg")
    update_index(photos, folder)
    stored, fresh = (
        {row.path: row for row in rows} for rows in (index.classify(LABELS), classify(photos, LABELS, model=model))
    )
    assert {path: row.labels for path, row in stored.items()} == {path: [row.label] for path, row in fresh.items()}
    assert [stored[path].score for path in fresh] == pytest.approx([row.score for row in fresh.values()], abs=5e-3)
    assert index.tags() == {}


def test_labels_must_fit_where_asked(index, model, photos):
    pictures, texts = model.encode_images(sorted(photos.iterdir())), model.encode_texts(LABELS)
    fit, winner = load_subjects(model).fit(pictures, texts), (pictures @ texts.T).argmax(axis=1)
    bar = np.median(fit[range(12), winner])
    settings = {"templates": ["{}"], "model": model, "min_fit": bar, "top": 1}
    several = classify(photos, LABELS, multi_label=True, **settings)
    assert [row.labels for row in several] == [[LABELS[n] for n in np.argsort(-row) if row[n] >= bar] for row in fit]
    assert all(row.score > 0.5 if row.labels else row.runners_up[0].score < 0.5 for row in several)
    single = classify(photos, LABELS, allow_none=True, **settings)
    assert [row.label for row in single] == [
        LABELS[n] if row[n] >= bar else None for row, n in zip(fit, winner, strict=True)
    ]
    assert len(index.classify(["red"], allow_none=True)) == 12


def test_saved_tags_filter_searches_until_they_are_replaced(run, index, folder, photos):
    def save(*flags):
        outcome = run("classify", "--index", folder, "--save-tags", *flags)
        assert outcome.code == 0, outcome.err
        return outcome.out

    rows = json.loads(save("--labels", ",".join(LABELS), "--json"))
    label = rows[0]["label"]
    tagged = {row["path"] for row in rows if row["label"] == label}
    assert {hit.path for hit in index.search("x", tags=[label], top=99)} == tagged
    index.classify(["all", "every"], multi_label=True, min_fit=-99, save_tags=True)
    hits = json.loads(run("search", "x", "--tag", label, "--tag", "all", "--top", 99, "--index", folder, "--json").out)
    assert {hit["path"]: hit["tags"] for hit in hits} == dict.fromkeys(tagged, sorted(["all", "every", label]))

    Path(rows[0]["path"]).unlink()
    update_index(photos, folder)
    assert index.tags()["all"] == 11
    index.classify(["all"], multi_label=True, min_fit=99, save_tags=True, folder="elsewhere")
    assert len(index.browse(99, tags=["all"])) == 11
    [row, *_] = csv.DictReader(save("--labels", "all,none", "--min-fit", 10, "--csv").splitlines())
    assert (row["label"], row["score"], row["label_2"] in ("all", "none")) == ("", "", True)
    assert index.search("x", tags="all") == []
    left = json.loads(run("tags", "--remove", "every", "--index", folder, "--json").out)
    assert (sum(left.values()), set(left) <= set(LABELS)) == (11, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "either a SOURCE"), (("a", "--index", "b"), "either"), (("a", "--save-tags"), "needs an index")],
)
def test_classify_takes_a_source_or_an_index(run, flags, message):
    assert message in run("classify", *flags, "--labels", "a,b").err
