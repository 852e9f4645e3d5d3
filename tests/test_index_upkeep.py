"""Moving, compacting and changing the model, and surviving kills and full disks while at it."""

import itertools
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from libraries import HashingModel, clustered, write_vectors

from mmretrieval import Index, UserError, load_model, update_index
from mmretrieval.data.parallel import map_readable
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.storage import digest_of
from mmretrieval.index import ingest, structure, writer
from mmretrieval.index.reader import Reader
from mmretrieval.index.relocate import relocate_index
from mmretrieval.index.rewrite import change_model, compact_index

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
REFUSED = 3


@pytest.fixture(scope="module")
def models(model, clip_folder):
    return HashingModel(model), HashingModel(load_model(clip_folder, exact=True))


@pytest.fixture
def library(tmp_path, own_cache, monkeypatch):
    """Files that only a `HashingModel` takes for pictures. No process is started for them, and commits are small.

    The cache is its own because its text vectors are not the real model's.
    """
    monkeypatch.setattr(ingest, "map_readable_in_workers", map_readable)
    monkeypatch.setattr(writer, "_COMMIT_PICTURES", 4)
    (tmp_path / "library").mkdir()
    add_files(tmp_path / "library", range(40))
    return tmp_path / "library"


def add_files(folder, numbers):
    for number in numbers:
        (folder / f"{number}.jpg").write_text(f"picture {number}")


def contents(folder, models):
    """Each path's digest, after checking that the index is whole and that every vector is its own picture's."""
    with closing(Reader(folder)) as reader:
        [model] = (model for model in models if model.checkpoint.fingerprint == reader.store.fingerprint)
        assert reader.store.catalogue.query("PRAGMA integrity_check") == [("ok",)]
        entries = [entry for _, copies in reader.snapshot().nearest(clustered(1)[0][0], 10**6) for entry in copies]
        assert len(entries) == reader.snapshot().describe()["count"]
        stored = reader.store.vectors()[[entry.row for entry in entries]]
        assert stored.tobytes() == b"".join(model.vector_of(entry.digest).tobytes() for entry in entries)
        return {entry.sample.path: entry.digest for entry in entries}


def on_disk(library):
    return {str(file): digest_of(file.read_bytes()) for file in library.rglob("*.jpg")}


def in_fork(job, prepare=lambda: None):
    """The exit code of a copy of this warm process, which is negative after a signal."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 1
    try:
        torch.set_num_threads(1)  # OpenMP would wait for ever for threads that the fork did not copy.
        prepare()
        job()
        code = 0
    except UserError as error:
        code = REFUSED if "still usable" in str(error) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def die_after(seconds):
    """An unhandled alarm ends a process as SIGKILL does: anywhere, even inside SQLite, and with no clean-up."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def test_fifty_random_kills(library, models, tmp_path):
    folder, draw, numbers = tmp_path / "index", random.Random(0), itertools.count(40)
    update_index(library, folder, model=models[0])
    kills, current = 0, 0
    spans = dict.fromkeys(("update", "compact", "change"), 0.03)
    while kills < 50:
        before, name = contents(folder, models), draw.choice(["update", "update", "compact", "change"])
        if name == "update":
            moved, *deleted = draw.sample(sorted(library.iterdir()), 6)
            moved.rename(library / f"moved-{next(numbers)}.jpg")
            list(map(Path.unlink, deleted))
            add_files(library, itertools.islice(numbers, 5))
        job = {
            "update": partial(update_index, library, folder, model=models[current], prune=True),
            "compact": partial(compact_index, folder),
            "change": partial(change_model, folder, models[1 - current], prune=True),
        }[name]
        code = in_fork(job, partial(die_after, draw.uniform(0.001, spans[name])))
        assert code in (0, -signal.SIGALRM)
        kills += bool(code)
        spans[name] *= 1.15 if code else 0.75  # They settle where a third of the runs finish, on any machine.
        after, present = contents(folder, models), on_disk(library)
        assert before.items() & present.items() <= after.items() <= before.items() | present.items()
        with closing(Reader(folder)) as reader:
            current = int(reader.store.fingerprint == models[1].checkpoint.fingerprint)

    known = set(contents(folder, models).values())
    assert update_index(library, folder, model=models[current], prune=True).embedded <= len(
        set(present.values()) - known
    )
    assert contents(folder, models) == present
    change_model(folder, models[current])
    assert sorted(entry.name.split("-")[0] for entry in folder.iterdir() if entry.is_dir()) == ["generation", "model"]


def test_a_first_run_may_be_killed_at_any_step(library, models, tmp_path):
    def die_at(step):
        def count(event, _):
            if event in ("os.mkdir", "os.rename", "sqlite3.connect") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        steps = itertools.count()
        sys.addaudithook(count)

    update_index(library, tmp_path / "warm", model=models[0])
    for step in itertools.count():
        job = partial(update_index, library, tmp_path / str(step), model=models[0])
        if not in_fork(job, partial(die_at, step)):
            break
        job()
        assert contents(tmp_path / str(step), models) == on_disk(library)
        assert len([entry for entry in (tmp_path / str(step)).iterdir() if entry.is_dir()]) == 2
    assert step > 5


def test_a_full_disk_leaves_a_usable_index(library, models, tmp_path):
    folder = tmp_path / "index"
    update_index(library, folder, model=models[0])
    add_files(library, range(40, 240))
    counts = []
    for limit in (100, 3_000, 20_000, 50_000, 70_000, 90_000):
        fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
        assert in_fork(partial(update_index, library, folder, model=models[0]), fill) == REFUSED
        counts.append(len(found := contents(folder, models)))
        assert found.items() <= on_disk(library).items()
    assert 40 == counts[0] < counts[-1]
    assert update_index(library, folder, model=models[0]).embedded == 240 - counts[-1]

    (library / "0.jpg").unlink()
    update_index(library, folder, model=models[0])
    for job in (partial(compact_index, folder), partial(change_model, folder, models[1])):
        assert in_fork(job, fill) == REFUSED
        assert contents(folder, models[:1]) == on_disk(library)
        assert len(list(folder.glob("generation-*"))) == 1


def test_a_disk_too_full_for_the_faiss_file_says_so(model, tmp_path, monkeypatch):
    out, folder = write_vectors(tmp_path / "out", clustered(1_000)[0]), tmp_path / "index"
    update_index(out, folder, model=model)
    monkeypatch.setattr(structure, "EXACT_ROWS", 500)
    assert (
        in_fork(partial(update_index, out, folder), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (8_000, 8_000)))
        == REFUSED
    )
    assert (Reader(folder).snapshot().describe()["count"], list(folder.glob("*/*.faiss"))) == (1_000, [])


def test_the_old_model_serves_until_the_new_one_is_complete(library, models, tmp_path, monkeypatch):
    folder, (old, new) = tmp_path / "index", models
    update_index(library, folder, model=old)
    index, seen = Index.open(folder), []
    hits = index.browse(99)
    index.mark("red", hits[3].id, True)

    def stream(samples, skips):
        for done, pair in enumerate(HashingModel.stream_samples(new, samples, skips)):
            seen.append((index.info()["fingerprint"], len(contents(folder, [old]))))
            if done == 25:
                raise KeyboardInterrupt
            yield pair

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(new, "stream_samples", stream)
        change_model(folder, new)
    assert set(seen) == {(old.checkpoint.fingerprint, 40)}

    add_files(library, [40])
    update_index(library, folder, model=old)
    assert change_model(folder, new).embedded == 41 - 25
    assert contents(folder, [new]) == on_disk(library)
    assert index.info()["fingerprint"] == new.checkpoint.fingerprint
    assert (index.browse(40), index.marks("red")) == (hits, {hits[3].id: True})
    assert len([entry for entry in folder.iterdir() if entry.is_dir()]) == 2


def test_a_model_change_waits_for_pictures_that_are_out_of_reach(library, models, tmp_path):
    folder = tmp_path / "index"
    shutil.copy(library / "0.jpg", library / "copy.jpg")
    update_index(library, folder, model=models[0])
    away = library.rename(tmp_path / "away")
    with pytest.raises(UserError, match="41 of the 41 pictures are missing"):
        change_model(folder, models[1])
    assert len(contents(folder, models[:1])) == 41
    away.rename(library)
    (library / "0.jpg").unlink()
    (library / "1.jpg").write_text("edited")
    report = change_model(folder, models[1])
    assert (report.count, list(report.skipped)) == (40, [str(library / "1.jpg")])
    assert Reader(folder).store.catalogue.skipped() == report.skipped
    update_index(library, folder, model=models[1])
    assert contents(folder, models[1:]) == on_disk(library)


def test_imported_vectors_cannot_change_model(models, tmp_path):
    update_index(write_vectors(tmp_path / "out", clustered(3)[0]), tmp_path / "index", model=models[0])
    with pytest.raises(UserError, match="imported vectors"):
        change_model(tmp_path / "index", models[1])


def test_compacting_erases_vectors_and_keeps_ids_and_marks(library, models, tmp_path):
    folder = tmp_path / "index"
    update_index(library, folder, model=models[0])
    index = Index.open(folder)
    first, *kept, last = index.browse(99)
    index.mark("red", kept[0].id, False)
    erased = digest_of(Path(first.path).read_bytes())
    for hit in (first, last):
        Path(hit.path).unlink()
    update_index(library, folder, model=models[0])
    assert [compact_index(folder), compact_index(folder)] == [2, 0]
    assert (index.browse(99), index.marks("red")) == (kept, {kept[0].id: False})
    everything = b"".join(file.read_bytes() for file in folder.glob("generation-*/*"))
    assert not any(
        trace in everything for trace in (erased, models[0].vector_of(erased).tobytes(), first.path.encode())
    )
    add_files(library, [77])
    update_index(library, folder, model=models[0])
    assert (index.browse(99)[-1].id, contents(folder, models)) == (last.id + 1, on_disk(library))


def test_an_index_and_its_library_move_together(photos, model, tmp_path, run):
    shard = tiny.write_colour_shard(tmp_path / "photos" / "colours.tar", 4)
    update_index([photos, shard], photos / "index", model=model)
    before = Index.open(photos / "index").search("red", top=99)
    moved = photos.rename(tmp_path / os.fsdecode(b"m\xf6ved"))
    index = Index.open(moved / "index")
    assert "is missing or differs" in run("relocate", photos, tmp_path, "--index", moved / "index").err
    assert "has no picture in" in run("relocate", tmp_path / "phot", moved, "--index", moved / "index").err
    assert "now finds 16 pictures" in run("relocate", photos, moved, "--index", moved / "index").out
    after = index.search("red", top=99)
    assert [(hit.id, hit.path) for hit in after] == [
        (hit.id, hit.path.replace(str(photos), str(moved))) for hit in before
    ]
    assert {read_picture(index.sample(hit.id)).size for hit in after} == {(64, 48)}
    report = update_index([moved, moved / "colours.tar"], moved / "index")
    assert (report.count, report.embedded, report.removed) == (16, 0, 0)


def test_a_library_moves_into_its_own_subfolder(library, models, tmp_path):
    (library / "inner").mkdir()
    (library / "inner/0.jpg").write_text("another picture")
    update_index(library, tmp_path / "index", model=models[0])
    between = library.rename(tmp_path / "between")
    library.mkdir()
    between.rename(library / "inner")
    assert relocate_index(tmp_path / "index", library, library / "inner") == 41
    assert contents(tmp_path / "index", models) == on_disk(library)


def test_the_commands(photos, model, clip_folder, tmp_path, run):
    folder = tmp_path / "index"
    update_index(photos, folder, model=model)
    (photos / "00.jpg").unlink()
    assert "change-model --index" in run("index", photos, "--index", folder, "--model", clip_folder).err
    run("index", photos, "--index", folder)
    assert "1 unused vector" in run("info", "--index", folder).out
    assert "Erased 1 unused vector" in run("compact", "--index", folder).out
    assert "11 embedded" in run("change-model", "--index", folder, "--model", clip_folder, "--exact").out
    index = Index.open(folder, model=clip_folder, exact=True)
    [hit] = index.search(vector=index.model.encode_images([photos / "05.jpg"]), top=1)
    assert (hit.path, hit.score) == (str(photos / "05.jpg"), pytest.approx(1, abs=1e-3))
