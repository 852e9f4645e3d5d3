"""A full disk is named, whichever library meets it, and leaves no mark once there is room again."""

import sqlite3
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import tiny

from mmretrieval import UserError, load_model, train_model
from mmretrieval.cache import cached, fingerprint
from mmretrieval.encode.cpu import build
from mmretrieval.encode.cpu.runtime import CpuTextTower

resource = pytest.importorskip("resource")


def with_no_room(function):
    """While it runs, no file can grow."""

    def limited(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


def fill_a_database(*_):
    with closing(sqlite3.connect("")) as db:
        db.executescript("PRAGMA max_page_count = 1; CREATE TABLE more (pages)")


@pytest.mark.parametrize(
    "write",
    [
        with_no_room(lambda draft: draft.write_bytes(bytes(1 << 16))),
        with_no_room(lambda draft: np.save(draft.with_suffix(".npy"), np.zeros(1 << 16))),
        fill_a_database,
    ],
)
def test_a_full_cache_is_named(write, own_cache):
    with pytest.raises(UserError, match="set MMRETRIEVAL_CACHE") as refusal:
        cached("kind", "key", write, lambda entry: entry.read_bytes())
    assert str(own_cache) in str(refusal.value)


def test_what_can_do_without_the_cache_does(own_cache, photos):
    files = sorted(photos.iterdir())
    with mock.patch("pathlib.Path.write_text", fill_a_database):
        without = fingerprint(files)
    assert without == fingerprint(files)


def test_a_full_disk_does_not_leave_a_tower_in_torch_for_good(open_clip_folder, own_cache):
    with mock.patch.object(build, "export_tokenizer", fill_a_database), pytest.raises(UserError, match="disk is full"):
        load_model(open_clip_folder).encode_texts(["red"])
    assert isinstance(load_model(open_clip_folder)._engine.text, CpuTextTower)


def test_a_run_stops_with_a_message_and_resumes(open_clip_folder, tmp_path):
    shard, run = tiny.write_colour_shard(tmp_path / "train.tar", 24), tmp_path / "run"
    settings = {"model": str(open_clip_folder), "batch_size": 4, "max_steps": 2, "device": "cpu"}
    with (
        mock.patch.object(safetensors.torch, "save_file", with_no_room(safetensors.torch.save_file)),
        pytest.raises(UserError, match="make room on its disk"),
    ):
        train_model(shard, run, **settings)
    assert load_model(train_model(shard, run, **settings).model, exact=True).encode_texts(["red"]).any()
