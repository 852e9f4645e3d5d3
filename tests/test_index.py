import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tiny
from filelock import FileLock
from libraries import clustered, write_vectors

from mmretrieval import Index, UserError, embed, update_index
from mmretrieval.data.pictures import read_picture


@pytest.fixture
def folder(photos, model, tmp_path):
    update_index(photos, tmp_path / "index", model=model)
    return tmp_path / "index"


def names(hits):
    return [Path(hit.path).name for hit in hits]


def assert_ranks_like_numpy(index, model, files):
    scores = model.encode_images(files) @ model.encode_texts(["red"])[0]
    hits = index.search("red", top=1000)
    assert {hit.path: hit.score for hit in hits} == pytest.approx(
        dict(zip(map(str, files), scores, strict=True)), abs=1e-3
    )
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert names(index.search("red", top=3)) == names(hits[:3])


def test_search_by_text_picture_and_vector(folder, photos, model):
    index = Index.open(folder)
    assert_ranks_like_numpy(index, model, sorted(photos.iterdir()))
    assert names(index.search(image=tiny.picture(4), top=1)) == ["04.jpg"]
    assert names(index.search(vector=5 * model.encode_images([photos / "07.jpg"]), top=1)) == ["07.jpg"]


@pytest.mark.parametrize(
    "query", [{}, {"text": " "}, {"vector": [1, 2]}, {"vector": np.zeros(32)}, {"text": "a", "top": 0}]
)
def test_meaningless_queries_are_refused(query, folder):
    with pytest.raises(UserError):
        Index.open(folder).search(**query)


def test_updating_embeds_only_new_content_and_readers_see_it(folder, photos, model):
    index = Index.open(folder)
    version = index.version
    assert (update_index(photos, folder).embedded, index.version) == (0, version)
    (photos / "00.jpg").unlink()
    (photos / "01.jpg").rename(photos / os.fsdecode(b"moved \xe9.jpg"))
    tiny.picture(50).save(photos / "02.jpg")
    tiny.picture(51).save(photos / "new.jpg")
    report = update_index(photos, folder)
    assert (report.count, report.embedded, report.removed) == (12, 2, 2)
    assert_ranks_like_numpy(index, model, sorted(photos.iterdir()))


def test_copies_count_but_share_a_hit(folder, photos):
    shutil.copy(photos / "03.jpg", photos / "copy.jpg")
    report = update_index(photos, folder)
    first, second = Index.open(folder).search(image=read_picture(photos / "03.jpg"), top=2)
    assert (report.count, report.embedded) == (13, 0)
    assert (first.copies, second.copies) == ((str(photos / "copy.jpg"),), ())


def test_unreadable_pictures_are_recorded_until_they_are_mended(folder, photos):
    for name in ("00.jpg", "twin.jpg"):
        (photos / name).write_bytes(b"broken")
    assert update_index(photos, folder).count == 11
    assert [Path(skip["path"]).name for skip in Index.open(folder).info()["skipped"]] == ["00.jpg", "twin.jpg"]
    tiny.picture(0).save(photos / "00.jpg")
    (photos / "twin.jpg").unlink()
    assert update_index(photos, folder).count == 12
    assert Index.open(folder).info()["skipped"] == []


def test_an_offline_source_empties_nothing(folder, photos, model, caplog):
    for seed in range(12, 60):
        tiny.picture(seed).save(photos / f"{seed}.jpg")
    update_index(photos, folder)
    for file in photos.iterdir():
        file.unlink()
    with pytest.raises(UserError, match="no pictures"):
        update_index(photos, folder)
    tiny.picture(0).save(photos / "00.jpg")
    assert update_index(photos, folder).count == 60
    assert "--prune" in caplog.text
    assert update_index(photos, folder, prune=True).count == 1
    assert_ranks_like_numpy(Index.open(folder), model, [photos / "00.jpg"])


def test_other_sources_are_updated_while_one_is_offline(folder, photos, tmp_path):
    backup = shutil.copytree(photos, tmp_path / "backup")
    assert update_index([photos, backup], folder).count == 24
    backup.rename(tmp_path / "unplugged")
    tiny.picture(50).save(photos / "new.jpg")
    report = update_index([photos, backup], folder)
    assert (report.count, list(report.skipped)) == (25, [str(backup)])
    (tmp_path / "unplugged").rename(backup)
    update_index([photos, backup], folder)
    assert Index.open(folder).info()["skipped"] == []


def test_shards_join_other_sources_and_their_hits_are_queries(folder, tmp_path):
    shard = tiny.write_colour_shard(tmp_path / "colours.tar", 8)
    assert update_index(shard, folder).count == 20
    index = Index.open(folder)
    [hit] = index.search(image=tiny.picture(2, colour="blue"), top=1)
    assert index.search(image=shard / "00002.jpg") == index.search(image=hit)
    assert (hit.path, hit.label, hit.captions[0]) == (f"{shard}/00002.jpg", "2", "a blue picture")
    assert read_picture(index.sample(hit.id)).size == (64, 48)


def test_an_index_outlives_its_models_folder_and_refuses_another(photos, tmp_path, open_clip_folder, clip_folder):
    own = shutil.copytree(open_clip_folder, tmp_path / "model")
    update_index(photos, tmp_path / "index", model=own)
    before = Index.open(tmp_path / "index").search("red")
    shutil.rmtree(own)
    shutil.copytree(clip_folder, own)
    moved = (tmp_path / "index").rename(tmp_path / "é #? moved")
    assert Index.open(moved).search("red") == before
    for use in (lambda: Index.open(moved, model=own), lambda: update_index(photos, moved, model=clip_folder)):
        with pytest.raises(UserError, match="was made with the model"):
            use()


def test_an_interrupted_run_keeps_its_work(photos, model, tmp_path):
    heard = []

    def interrupt(done, total):
        heard.append((done, total, len(Index.open(tmp_path / "index")) <= done))
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        update_index(photos, tmp_path / "index", model=model, on_progress=interrupt)
    assert heard == [(done, 12, True) for done in range(6)]
    with next(tmp_path.glob("index/*/vectors.f16")).open("ab") as file:
        file.write(b"half a row from a kill")
    assert len(Index.open(tmp_path / "index").search("red")) == 5
    assert update_index(photos, tmp_path / "index").embedded == 7
    assert_ranks_like_numpy(Index.open(tmp_path / "index"), model, sorted(photos.iterdir()))


def test_unusable_folders_are_refused(folder, photos, model):
    with pytest.raises(UserError, match="no index in"):
        Index.open(photos)
    with pytest.raises(UserError, match="holds other files"):
        update_index(photos, photos, model=model)
    with FileLock(folder / "writer.lock"), pytest.raises(UserError, match="Another run"):
        update_index(photos, folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("*.json", b'{"format_version": 99}', "format 99"),
        ("*.json", b"", "Cannot read"),
        ("*.json", b'{"format_version": 1, "generation": "../other", "draft": null}', "names no generation"),
        ("*/catalogue.sqlite", b"garbage" * 100, "Cannot read"),
        ("*/catalogue.sqlite", None, "Cannot read"),
        ("*/vectors.f16", b"short", "cut off"),
        ("*/vectors.f16", None, "missing"),
    ],
)
def test_damage_is_named_and_nothing_more_is_deleted(file, content, message, folder, photos):
    damaged = next(folder.glob(file))
    damaged.unlink() if content is None else damaged.write_bytes(content)
    before = set(folder.glob("*/*"))
    for use in (lambda: Index.open(folder), lambda: update_index(photos, folder)):
        with pytest.raises(UserError, match=message):
            use()
    assert set(folder.glob("*/*")) == before


def test_labels_and_fields_pass_through_embed(photos, model, tmp_path):
    rows = [f"{file},kind {number % 2},{2000 + number}-01-01" for number, file in enumerate(sorted(photos.iterdir()))]
    (tmp_path / "table.csv").write_text("\n".join(["image,label,taken", *rows]))
    embed(tmp_path / "table.csv", tmp_path / "vectors", model=model)
    update_index(tmp_path / "vectors", tmp_path / "imported")
    hits = Index.open(tmp_path / "imported").browse(10, where={"label": "kind 1"}, until="2003")
    assert [(hit.label, hit.taken[:4]) for hit in hits] == [("kind 1", "2001"), ("kind 1", "2003")]


def test_embedded_vectors_index_without_their_pictures(model, clip_folder, tmp_path):
    shard, out = tiny.write_colour_shard(tmp_path / "colours.tar", 8), tmp_path / "vectors"
    update_index(shard, tmp_path / "direct", model=model)
    assert embed(shard, out, model=model).count == 8
    captions = pyarrow.parquet.read_table(out / "metadata/metadata_0.parquet")["caption"].to_pylist()
    np.testing.assert_allclose(np.load(out / "text_emb/text_emb_0.npy"), model.encode_texts(captions), atol=1e-3)
    shard.unlink()

    assert [update_index(out, tmp_path / "imported").embedded for _ in range(2)] == [8, 0]
    direct, imported = (Index.open(tmp_path / name).search("red") for name in ("direct", "imported"))
    assert {hit.path: hit.score for hit in imported} == pytest.approx({hit.path: hit.score for hit in direct}, abs=1e-3)
    with pytest.raises(UserError, match="made with the model"):
        update_index(out, tmp_path / "wrong", model=clip_folder)
    (out / "mmretrieval.json").unlink()
    with pytest.raises(UserError, match="does not say which model"):
        update_index(out, tmp_path / "unknown")
    assert not (tmp_path / "wrong").exists()


def test_a_moved_library_leaves_no_dead_paths(folder, photos, model):
    moved = photos.rename(photos.with_name("moved"))
    report = update_index(moved, folder)
    assert (report.count, report.embedded, report.removed) == (12, 0, 12)
    assert_ranks_like_numpy(Index.open(folder), model, sorted(moved.iterdir()))


def test_a_folder_drops_deleted_files_that_were_indexed_by_name(photos, model, tmp_path):
    update_index(sorted(photos.iterdir()), tmp_path / "index", model=model)
    (photos / "00.jpg").unlink()
    assert update_index(photos, tmp_path / "index").count == 11


def test_an_unmounted_part_stays_and_a_pruned_source_goes(folder, photos):
    (photos / "drive").mkdir()
    for seed in range(100, 160):
        tiny.picture(seed).save(photos / ("drive" if seed < 125 else "") / f"{seed}.jpg")
    update_index(photos, folder)
    for file in (photos / "drive").iterdir():
        file.unlink()
    assert update_index(photos, folder).count == 72
    shutil.rmtree(photos)
    assert update_index(photos, folder, prune=True).count == 0
    assert Index.open(folder).search("red") == []


def test_most_of_a_small_library_needs_pruning_too(folder, photos):
    for file in sorted(photos.iterdir())[2:]:
        file.unlink()
    assert update_index(photos, folder).count == 12
    assert "10 of its pictures are missing" in Index.open(folder).info()["skipped"][0]["reason"]
    report = update_index(photos, folder, prune=True)
    assert (report.count, Index.open(folder).info()["skipped"]) == (2, [])


def test_another_drive_in_the_same_place_drops_nothing(folder, photos):
    for file in photos.iterdir():
        file.unlink()
    for seed in range(100, 125):
        tiny.picture(seed).save(photos / f"other-{seed}.jpg")
    assert [update_index(photos, folder).count for _ in range(2)] == [37, 37]


def test_a_run_with_no_drive_at_all_does_not_forget_the_first_one(folder, photos, tmp_path):
    sources = [photos, tiny.write_colour_shard(tmp_path / "always there.tar", 2)]
    photos.rename(tmp_path / "first drive")
    photos.mkdir()
    for seed in range(100, 125):
        tiny.picture(seed).save(photos / f"second-{seed}.jpg")
    assert update_index(sources, folder).count == 39
    second = photos.rename(tmp_path / "second drive")
    assert update_index(sources, folder).count == 39
    second.rename(photos)
    assert update_index(sources, folder).count == 39


def test_an_unplugged_backup_keeps_its_pictures(folder, photos, tmp_path):
    backup = shutil.copytree(photos, tmp_path / "backup")
    update_index(backup, folder)
    shutil.rmtree(backup)
    (photos / "00.jpg").unlink()
    assert update_index(photos, folder).count == 23


def test_a_source_that_is_back_is_no_longer_skipped(folder, photos, tmp_path):
    shard = tiny.write_colour_shard(tmp_path / "colours.tar", 2)
    update_index(shard, folder)
    away = shard.rename(tmp_path / "away")
    assert list(update_index([photos, shard], folder).skipped) == [str(shard)]
    update_index(away.rename(shard), folder)
    assert Index.open(folder).info()["skipped"] == []


def test_a_shards_repeated_member_stays_indexed(photos, model, tmp_path):
    with tarfile.open(shard := tmp_path / "twice.tar", "w") as tar:
        for name in ("00.jpg", "01.jpg"):
            tar.add(photos / name, "same.jpg")
    assert [update_index(shard, tmp_path / "index", model=model).count for _ in range(2)] == [1, 1]


def test_imported_keys_do_not_overwrite_another_folders(model, tmp_path):
    vectors, folder = clustered(5)[0], tmp_path / "index"
    update_index(write_vectors(tmp_path / "a", vectors[:2], image_path=["001", "/p/x.jpg"]), folder, model=model)
    report = update_index(write_vectors(tmp_path / "b", vectors[2:], image_path=["001", "/p/x.jpg", "002"]), folder)
    assert list(report.skipped) == [f"{tmp_path}/b/001"]
    best = [Index.open(folder).search(vector=vectors[row], top=1)[0] for row in (0, 3, 4)]
    assert {hit.path: hit.score for hit in best} == pytest.approx({"001": 1, "/p/x.jpg": 1, "002": 1}, abs=1e-3)


def test_a_run_that_indexed_nothing_binds_no_model(photos, model, clip_folder, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"no")
    with pytest.raises(UserError, match="None of the pictures"):
        update_index(tmp_path / "bad.jpg", tmp_path / "index", model=model)
    assert update_index(photos, tmp_path / "index", model=clip_folder).count == 12


def test_sources_pool_what_they_say_and_metadata_stays_json(folder, photos):
    (photos.parent / "rows.jsonl").write_text(
        '{"image": "photos/00.jpg", "text": "one", "width": NaN}\n{"image": "a\\u0000"}'
    )
    assert len(update_index([photos.parent / "rows.jsonl", photos], folder).skipped) == 1
    [hit] = Index.open(folder).search(image=read_picture(photos / "00.jpg"), top=1)
    assert (hit.captions, hit.metadata) == (("one",), {"width": None})


def test_importing_again_follows_the_vectors_folder(model, tmp_path):
    vectors, _ = clustered(8)
    out, folder = write_vectors(tmp_path / "out", 300 * vectors[:6].astype(np.float64)), tmp_path / "index"
    assert update_index(out, folder, model=model).count == 6
    changed = np.array(
        [300 * vectors[0].astype(np.float64), vectors[6], vectors[6], np.zeros(32), vectors[7], vectors[7]]
    )
    changed[4, 5] = np.nan
    write_vectors(out, changed, image_path=[f"/pictures/{number}.jpg" for number in (0, 1, 9, 2, 3, 9)])
    write_vectors(out, vectors[7:], part=1)
    report = update_index(out, folder)
    assert (report.count, report.embedded, report.removed) == (3, 1, 4)
    assert sorted((Path(path).name, why[:10]) for path, why in report.skipped.items()) == [
        *(("0.jpg", "an earlier"), ("2.jpg", "its vector"), ("3.jpg", "its vector"), ("9.jpg", "an earlier"))
    ]
    best, other = Index.open(folder).search(vector=vectors[6])
    assert (best.path, best.copies, other.path) == ("/pictures/1.jpg", ("/pictures/9.jpg",), "/pictures/0.jpg")
    assert (best.score, other.score) == pytest.approx((1, vectors[0] @ vectors[6]), abs=1e-3)


def test_broken_vector_folders_are_refused(model, tmp_path):
    vectors, _ = clustered(4)
    for message, damage in {
        "needs an image_path": lambda out: np.save(out / "img_emb/img_emb_0.npy", vectors[:3]),
        "one row of numbers": lambda out: np.save(out / "img_emb/img_emb_0.npy", vectors.astype(str)),
        "another model": lambda out: np.save(out / "img_emb/img_emb_0.npy", vectors[:, :8]),
        "Cannot read the table": lambda out: (out / "metadata/metadata_0.parquet").write_text("no"),
    }.items():
        damage(out := write_vectors(tmp_path / "out", vectors))
        with pytest.raises(UserError, match=message):
            update_index(out, tmp_path / "index", model=model)
