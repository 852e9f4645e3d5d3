"""The approximate search, on an index that counts as large from 1,000 vectors on."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
from libraries import clustered, paths, unit, write_vectors

from mmretrieval import update_index
from mmretrieval.index import building, structure
from mmretrieval.index.faiss_process import FaissProcess
from mmretrieval.index.filters import Filter
from mmretrieval.index.reader import Reader
from mmretrieval.index.store import Store
from mmretrieval.index.structure import Structure
from mmretrieval.models.additions import Additions

COUNT = 12_000
VECTORS, CLUMPS = clustered(COUNT)
LOTS = np.random.default_rng(1).random(COUNT)
SETS = {
    "rare": LOTS < 0.0005,
    "fifth": LOTS < 0.2,
    "most": LOTS < 0.99,
    "clumps": CLUMPS < 6,  # Far from most queries, so that the nearest lists hold none of them.
}


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structure, "EXACT_ROWS", 1_000)
        patch.setattr(building, "MAX_TAIL", 100)
        yield


@pytest.fixture(scope="module")
def built(model, tmp_path_factory, small_limits):
    folder = tmp_path_factory.mktemp("scale")
    write_vectors(folder / "out", VECTORS, **SETS)
    update_index(folder / "out", folder / "index é", model=model)
    return folder / "index é"


@pytest.fixture(scope="module")
def reader(built):
    with closing(Reader(built)) as opened:
        yield opened


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "index")


@pytest.fixture(scope="module")
def queries(model):
    texts = [f"{colour} {thing}" for colour in ("red", "pale", "dark", "tiny", "wet") for thing in "abcdefghij"]
    return {"text": model.encode_texts(texts), "picture": clustered(50, seed=2)[0]}


def recall(snapshot, queries, allowed=True, top=10, **options):
    shares = []
    for query in queries:
        scores = np.where(allowed, VECTORS.astype(np.float16).astype(np.float32) @ query, -np.inf)
        best = [row for row in np.argsort(-scores)[:top] if scores[row] > -np.inf]
        matches = snapshot.nearest(query, top, **options)
        rows = [int(path[len("/pictures/") : -4]) for path in paths(matches)]
        assert len(rows) == len(best)
        np.testing.assert_allclose([score for score, _ in matches], scores[rows], atol=1e-3)
        shares.append(np.isin(best, rows).mean())
    return np.mean(shares)


def recorded(folder):
    with closing(Store(folder)) as store:
        return Structure.of(store)


@pytest.mark.parametrize("kind", ["text", "picture"])
@pytest.mark.parametrize("chosen", [None, *SETS])
def test_recall_meets_the_target(kind, chosen, reader, queries):
    filter = Filter(where={chosen: "true"} if chosen else {})
    assert recall(reader.snapshot(), queries[kind], SETS.get(chosen, True), filter=filter) >= 0.98
    assert reader.snapshot().describe()["kind"] == "IVF218,PQ16x4fsr"


@pytest.mark.parametrize("top", [1, 30, 5_000])
def test_any_number_of_results(top, reader, queries):
    assert recall(reader.snapshot(), queries["text"][: 3 if top > 100 else None], top=top) >= 0.98


def test_the_recorded_recall_is_measured_and_a_narrower_search_misses_it(built, folder, queries):
    tuned = recorded(built)
    assert 0.98 <= tuned.recall < 1
    assert tuned.probes < 218
    with closing(Store(folder)) as store:
        replace(tuned, probes=1).save(store)
        assert recall(Reader(folder).snapshot(), queries["text"]) < 0.9
        replace(tuned, probes=1, text_recall=0.5).save(store)  # A structure known to miss the target is not used.
        assert recall(Reader(folder).snapshot(), queries["text"]) >= 0.995


def test_growth_is_searched_at_once_and_rebuilds_rarely(folder, tmp_path):
    reader, first, added = Reader(folder), recorded(folder), 0
    # Beside the file, added to it, tuned again, and trained again.
    for part, (count, rows, tuned, trained) in enumerate(
        [
            (50, 12_000, 12_000, 12_000),
            (150, 12_200, 12_000, 12_000),
            (800, 13_000, 13_000, 12_000),
            (12_000, *[25_000] * 3),
        ]
    ):
        vectors, _ = clustered(count, seed=10 + part)
        update_index(write_vectors(tmp_path / str(part), vectors, first=COUNT + added, new=[True] * count), folder)
        now = recorded(folder)
        assert (now.rows, now.tuned_rows, now.trained_rows, now == first) == (rows, tuned, trained, part == 0)
        for filter in (None, Filter("/pictures"), Filter(where={"new": "true"})):
            assert paths(reader.snapshot().nearest(vectors[0], 1, filter=filter)) == [f"/pictures/{COUNT + added}.jpg"]
        assert len(list(folder.glob("*/*.faiss"))) == 1
        added += count


def test_deleted_pictures_leave_and_then_their_vectors_do(built, folder, queries):
    reader, kept = Reader(folder), CLUMPS >= 6
    with closing(Store(folder)) as store:
        store.catalogue.remove(f"/pictures/{row}.jpg" for row in np.flatnonzero(~kept))
    assert recall(reader.snapshot(), VECTORS[~kept][:20], kept) >= 0.98
    assert reader.snapshot().describe()["unused_vectors"] == (~kept).sum()

    kept = CLUMPS >= 15
    with closing(Store(folder)) as store:
        store.catalogue.remove(f"/pictures/{row}.jpg" for row in np.flatnonzero(~kept))
    old, last = reader.snapshot(), np.flatnonzero(kept)[-1]
    update_index(write_vectors(folder.with_name("one"), VECTORS[[last]], first=last), folder)
    assert (reader.snapshot().describe()["unused_vectors"], len(reader.store.vectors())) == (0, kept.sum())
    assert recorded(folder).rows == kept.sum()
    assert min(recall(reader.snapshot(), queries["text"], kept), recall(old, queries["text"][:5], kept)) >= 0.98


@pytest.mark.parametrize("damage", ["missing", "short", "garbled"])
def test_the_faiss_file_is_only_derived(damage, built, folder, queries, caplog):
    [file] = folder.glob("*/*.faiss")
    size = file.stat().st_size
    file.unlink()
    if damage != "missing":
        file.write_bytes(b"x" * (size if damage == "garbled" else 10))
    assert recall(Reader(folder).snapshot(), queries["text"][:10]) >= 0.99
    assert ("delete it and run index again" in caplog.text) == (damage == "garbled")
    if damage == "short":
        update_index(built.with_name("out"), folder)
        assert replace(recorded(folder), file="") == replace(recorded(built), file="")


def test_searches_outlive_the_faiss_process_and_threads_share_it(built, queries):
    def children():
        return {child for child in psutil.Process().children() if "faiss_worker" in " ".join(child.cmdline())}

    others, reader = children(), Reader(built)
    expected = [reader.snapshot().nearest(query, 10) for query in queries["text"]]
    [own] = children() - others
    own.kill()
    own.wait()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda query: reader.snapshot().nearest(query, 10), queries["text"])) == expected
    reader.close()
    assert not children() - others


def test_a_failed_build_leaves_an_exact_index(model, tmp_path, monkeypatch):
    call = FaissProcess.call

    def interrupt(self, method, *arguments):
        if method == "list_ranks":
            raise KeyboardInterrupt
        return call(self, method, *arguments)

    monkeypatch.setattr(FaissProcess, "call", interrupt)
    with pytest.raises(KeyboardInterrupt):
        update_index(write_vectors(tmp_path / "out", VECTORS[:1100]), tmp_path / "index", model=model)
    facts = Reader(tmp_path / "index").snapshot().describe()
    assert (facts["count"], facts["kind"], list(tmp_path.glob("index/*/*.faiss"))) == (1100, "exact", [])


def test_vectors_without_any_structure_are_still_found(model, tmp_path):
    vectors = unit(np.random.default_rng(0).standard_normal((3_050, 32)))
    update_index(write_vectors(tmp_path / "out", vectors[50:]), tmp_path / "index", model=model)
    reader = Reader(tmp_path / "index")
    found = [[copies[0].row for _, copies in reader.snapshot().nearest(query, 10)] for query in vectors[:50]]
    assert np.mean(list(map(np.isin, np.argsort(-vectors[:50] @ vectors[50:].T)[:, :10], found))) >= 0.98


def test_a_model_that_reads_no_text_is_tuned_on_pictures(clip_folder, tmp_path):
    Additions(answers_text=False).write(shutil.copytree(clip_folder, tmp_path / "model"))
    update_index(write_vectors(tmp_path / "out", VECTORS[:1100]), tmp_path / "index", model=tmp_path / "model")
    facts = Reader(tmp_path / "index").snapshot().describe()
    assert (facts["kind"][:3], facts["text_recall"]) == ("IVF", None)
    assert facts["recall"] == facts["picture_recall"] >= 0.98


def test_faiss_is_never_imported_beside_its_caller(built):
    script = (
        "import sys; from mmretrieval.index import structure, reader, update; structure.EXACT_ROWS = 0; "
        "r = reader.Reader(sys.argv[1]); r.snapshot().nearest(r.store.vectors()[0], 3); "
        "print(r.snapshot().describe()['kind'], {'faiss', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, built], text=True) == "IVF218,PQ16x4fsr set()\n"


@pytest.mark.parametrize("dimension", [1, 33, 512, 640, 768, 1024, 1152, 1280, 1536])
def test_codes_fit_any_width_in_256_bytes(dimension):
    codes = int(building.choose_kind(10**6, dimension).removeprefix("IVF2000,PQ").removesuffix("x4fsr"))
    assert dimension % codes == 0
    assert dimension / 4 <= codes <= 512
