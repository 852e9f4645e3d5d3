import importlib
import os
import select
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import errands
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmretrieval import Skips, UserError, pack
from mmretrieval.data.shard_lists import read_shards
from mmretrieval.data.shards import read_shard
from mmretrieval.data.sources import read_samples
from mmretrieval.data.workers import map_in_workers, stop_workers
from mmretrieval.encode import pixels
from mmretrieval.errors import UnreadableError


def start_script(folder, text):
    """A user's script, with no guard around its top level."""
    script = folder / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        f"import errands\nfrom mmretrieval.data.workers import map_in_workers\n{text}"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-u", script], text=True, start_new_session=True, **pipes)


@given(st.lists(st.integers(0, 50), max_size=40), st.integers(1, 9), st.integers(1, 2), st.integers(0, 30))
def test_results_are_those_of_map(numbers, chunk, workers, ahead):
    results = list(map_in_workers(errands.mixed, numbers, workers=workers, chunk=chunk, ahead=ahead))
    for found, expected in zip(results, map(errands.mixed, numbers), strict=True):
        assert found.note == expected.note
        assert found.tokens.flags.aligned
        np.testing.assert_array_equal(found.pixels, expected.pixels, strict=True)
        np.testing.assert_array_equal(found.tokens, expected.tokens, strict=True)


@pytest.mark.parametrize(("ahead", "taken"), [(0, 16), (100, 104)])
def test_endless_items_are_taken_only_so_far_ahead(ahead, taken):
    numbers = count()
    results = map_in_workers(str, numbers, workers=2, chunk=4, ahead=ahead)
    assert list(islice(results, 4)) == ["0", "1", "2", "3"]
    assert next(numbers) == taken


def test_only_an_item_that_kills_its_worker_is_blamed(tmp_path):
    orders = ["a", "crash 1", "b", "refuse 2", f"once {tmp_path / 'marker'}", "print x", "exit 3", "c"]
    results = list(map_in_workers(errands.obey, orders, chunk=4, name=str))
    errors = {result.path: result.reason for result in results if isinstance(result, UnreadableError)}
    assert [getattr(result, "path", result) for result in results] == orders
    assert list(errors) == ["crash 1", "refuse 2", "exit 3"]
    assert errors["crash 1"].startswith("it crashed the decoder")


def test_a_picture_that_crashes_the_decoder_is_skipped(model, photos, monkeypatch):
    samples, skips = read_samples(photos, Skips()), Skips()
    expected = np.delete(model.encode_images(samples), 3, axis=0)
    monkeypatch.setattr(pixels, "_load", errands.load_or_crash)
    kept, vectors = model.encode_samples(samples, skips)
    assert (len(kept), list(skips.reasons)) == (11, [str(photos / "03.jpg")])
    np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_other_errors_are_raised_and_torch_stays_out():
    with pytest.raises(ValueError, match="invalid literal"):
        list(map_in_workers(int, ["1", "x"]))
    with pytest.raises(ImportError, match="torch"):
        list(map_in_workers(importlib.import_module, ["torch"]))
    with pytest.raises(OSError, match="cannot hand them over"):
        list(map_in_workers(importlib.import_module, ["os"]))


def test_workers_that_cannot_start_blame_no_picture(monkeypatch):
    stop_workers()
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with pytest.raises(UserError, match="Cannot start a process"):
        list(map_in_workers(str, [1]))


def test_a_worker_is_reused_in_new_surroundings_and_replaced_when_gone(tmp_path, monkeypatch):
    [first] = map_in_workers(errands.process_id, [0])
    monkeypatch.setenv("ERRAND", "new")
    monkeypatch.chdir(tmp_path)
    assert list(map_in_workers(os.getenv, ["ERRAND"])) == ["new"]
    assert list(map_in_workers(os.path.abspath, ["x"])) == [str(tmp_path / "x")]
    assert list(map_in_workers(errands.process_id, [0])) == [first]
    os.kill(first, signal.SIGKILL)
    [second] = map_in_workers(errands.process_id, [0])
    assert second not in (first, os.getpid())


def test_threads_map_at_once():
    def total(start):
        return sum(map_in_workers(abs, range(-start, 0), workers=1, chunk=3))

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(total, range(40))) == [number * (number + 1) // 2 for number in range(40)]


def test_workers_outlast_signals_that_the_parent_defers(tmp_path):
    text = """
import signal
for kind in (signal.SIGINT, signal.SIGTERM):
    signal.signal(kind, lambda *_: None)
for _ in range(2):
    print(*map_in_workers(errands.process_id, [0]))
    input()
"""
    with start_script(tmp_path, text) as parent:
        worker = int(parent.stdout.readline())
        for kind in (signal.SIGINT, signal.SIGTERM):
            os.killpg(parent.pid, kind)
            os.kill(worker, kind)
        assert parent.communicate("\n\n") == (f"{worker}\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="waits on a pidfd")
def test_a_stuck_worker_dies_with_a_killed_parent(tmp_path):
    marker = tmp_path / "stuck"
    text = f"print(*map_in_workers(errands.process_id, [0]))\nlist(map_in_workers(errands.obey, ['hang {marker}']))"
    with start_script(tmp_path, text) as parent:
        worker = os.pidfd_open(int(parent.stdout.readline()))
        while not marker.exists() and parent.poll() is None:
            time.sleep(0.01)
        parent.kill()
    assert select.select([worker], [], [], 60)[0]


def test_shards_listed_in_workers_are_those_listed_here(photos, tmp_path):
    pack(photos, tmp_path / "shards", shard_size=2)
    shards = sorted(map(str, (tmp_path / "shards").glob("*.tar")))
    with tarfile.open(shards[2], "a") as shard:
        shard.addfile(tarfile.TarInfo("lonely.txt"))
    skips, expected = Skips(), Skips()
    assert list(read_shards(shards, skips)) == [sample for shard in shards for sample in read_shard(shard, expected)]
    assert skips.reasons == expected.reasons != {}
    os.truncate(shards[4], 700)
    with pytest.raises(UserError, match=r"000004\.tar is cut off"):
        list(read_shards(shards, skips))
