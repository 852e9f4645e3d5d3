import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mmretrieval.cache import cached, entry_path

HALFWAY = """
from mmretrieval.cache import cached
def write(draft):
    draft.write_bytes(bytes(100))
    print(flush=True)
    input()
cached("kind", "theirs", write, lambda entry: entry.read_bytes())
"""


@pytest.fixture(autouse=True)
def folder(own_cache):
    return own_cache / "kind"


def make(key):
    cached("kind", key, lambda draft: draft.write_bytes(bytes(10)), Path.read_bytes, limit=110)
    return entry_path("kind", key)


def test_a_running_jobs_draft_is_counted_and_a_killed_ones_is_deleted(folder):
    with subprocess.Popen([sys.executable, "-c", HALFWAY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        old, new = make("old"), make("new")
        assert (old.exists(), len(list(folder.glob(".*.partial")))) == (False, 1)
        job.kill()
    newest = make("newest")
    assert set(folder.iterdir()) == {new, newest}


def test_rivals_write_once_and_leave_no_lock(folder):
    writes = []

    def write(draft):
        writes.append(draft.write_text("made"))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda turn: cached("kind", turn // 4, write, Path.read_text), range(20))) == {"made"}
    assert len(writes) == len(list(folder.iterdir())) == 5


def test_a_failed_write_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cached("kind", "key", lambda draft: draft.write_text("half") / 0, Path.read_text)
    assert not list(folder.iterdir())
