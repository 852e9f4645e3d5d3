import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tiny
from filelock import FileLock

from mmretrieval import Index, UserError, embed, update_index
from mmretrieval.data.pictures import read_picture
from mmretrieval.index import writer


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
    assert update_index(photos, folder).embedded == 0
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
    first, second = Index.open(folder).search(image=photos / "03.jpg", top=2)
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


def test_shards_join_other_sources_and_their_hits_are_queries(folder, tmp_path):
    shard = tiny.write_colour_shard(tmp_path / "colours.tar", 8)
    assert update_index(shard, folder).count == 20
    index = Index.open(folder)
    [hit] = index.search(image=shard / "00002.jpg", top=1)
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


@pytest.mark.parametrize("content", [None, b"", b"IxSQ garbage"])
def test_the_faiss_file_is_only_derived(content, folder, photos):
    before, file = Index.open(folder).search("red"), folder / "search.faiss"
    whole = file.read_bytes()
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    assert Index.open(folder).search("red") == before
    update_index(photos, folder)
    assert file.read_bytes() == whole


def test_an_interrupted_run_keeps_its_work(photos, model, tmp_path, monkeypatch):
    add = writer.Writer.add_vector

    def interrupt(self, *vector):
        if self.new_vectors == 5:
            raise KeyboardInterrupt
        add(self, *vector)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.Writer, "add_vector", interrupt)
        update_index(photos, tmp_path / "index", model=model)
    with (tmp_path / "index/vectors.f16").open("ab") as file:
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
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="format 99"):
        Index.open(folder)
    (folder / "catalogue.sqlite").write_bytes(b"garbage" * 100)
    with pytest.raises(UserError, match="Cannot read"):
        Index.open(folder)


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
    [hit] = Index.open(folder).search(image=photos / "00.jpg", top=1)
    assert (hit.captions, hit.metadata) == (("one",), {"width": None})


def test_reader(folder, photos, model):
    from mmretrieval.index.filters import Filter
    from mmretrieval.index.reader import Reader

    reader, query = Reader(folder), model.encode_texts(["red"])[0]
    found = reader.nearest(query, 3, filter=Filter(folder="photos"))
    assert reader.nearest(query, 2, without=[found[0][1][0].digest]) == found[1:]
    assert (
        reader.nearest(query, 2, within=[])
        == reader.nearest(query, 2, filter=Filter(since="2019", where={"label": "a"}))
        == []
    )
    assert reader.folders() == {str(photos): 12}
