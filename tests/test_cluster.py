import json
import os
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

from mmretrieval import UserError, embed, pack, update_index
from mmretrieval.data.embeddings import is_embeddings
from mmretrieval.encode import cluster
from mmretrieval.encode.cluster import embed_on_ray
from mmretrieval.encode.ray_session import Crew, _private_settings, plan_crew


@pytest.fixture
def shards(photos, tmp_path):
    """Four shards, of which only one has a caption, and one an unreadable picture."""
    (photos / "05.txt").write_text("a red picture")
    pack(photos, tmp_path / "shards", shard_size=3)
    with tarfile.open(tmp_path / "shards" / "train-000001.tar", "a") as shard:
        shard.add(photos / "05.txt", "bad.jpg")
    return tmp_path / "shards"


@pytest.fixture
def without_ray(model, monkeypatch):
    """Runs the tasks in this process, and lists the shards that they were for."""
    embedded = []

    def run(tasks, parts, name, *_):
        worker = cluster._Embedder(parts, name, "cpu", 1)
        for task in tasks:
            embedded.append(Path(task["shard"]).name)
            yield worker(task)

    monkeypatch.setattr(cluster, "_run", run)
    monkeypatch.setattr(cluster, "limit_cores", lambda _: None)
    return embedded


def contents(folder):
    tables = map(pyarrow.parquet.read_table, sorted(folder.glob("metadata/*")))
    rows = [(Path(row["image_path"]).name, row.get("caption", "")) for table in tables for row in table.to_pylist()]
    vectors = {kind.name: np.concatenate([*map(np.load, sorted(kind.iterdir()))]) for kind in folder.glob("*_emb")}
    return rows, vectors, json.loads((folder / "mmretrieval.json").read_text())


def assert_as_one_process(folder, shards, model):
    embed(shards, folder.with_name("alone"), model=model)
    (rows, vectors, record), (same_rows, expected, same_record) = map(contents, (folder, folder.with_name("alone")))
    assert (rows, record, vectors.keys()) == (same_rows, same_record, expected.keys())
    for kind in expected:  # A text tower's first run rounds differently from later ones.
        np.testing.assert_allclose(vectors[kind], expected[kind], rtol=0, atol=0 if kind == "img_emb" else 0.01)
    assert not list(folder.glob(".*"))


def test_a_private_ray_survives_a_killed_worker(shards, model, open_clip_folder, tmp_path):
    model.warm_up()
    before, killed, listening = set(psutil.Process().children(recursive=True)), [], set()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("2.tar") and not killed:
                started = set(psutil.Process().children(recursive=True)) - before
                sockets = (socket for socket in psutil.net_connections() if socket.pid in {one.pid for one in started})
                listening.update(socket.laddr.ip for socket in sockets if socket.status == "LISTEN")
                killed.extend(process for process in started if process.name().startswith("ray::MapWorker"))
                for process in killed:
                    process.kill()
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=shards)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = f"http://127.0.0.1:{server.server_port}/train-{{000000..000003}}.tar"
        report = embed_on_ray(urls, tmp_path / "out", model=open_clip_folder, workers=2, device="cpu")
        server.shutdown()
    assert killed
    assert listening
    assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in listening)
    assert (report.count, [Path(path).name for path in report.skipped]) == (12, ["bad.jpg"])
    assert_as_one_process(tmp_path / "out", shards, model)
    assert update_index(tmp_path / "out", tmp_path / "index").count == 12


def test_a_damaged_shard_holds_up_only_itself(shards, model, open_clip_folder, clip_folder, tmp_path, without_ray):
    out, damaged = tmp_path / "out", shards / "train-000002.tar"
    whole = damaged.read_bytes()
    os.truncate(damaged, 700)
    with pytest.raises(UserError, match=r"1 of the shards .*train-000002"):
        embed_on_ray(shards, out, model=open_clip_folder)
    assert not is_embeddings(out)
    for other in ({"model": clip_folder}, {"model": open_clip_folder, "exact": True}):
        with pytest.raises(UserError, match="another model"):
            embed_on_ray(shards, out, **other)

    damaged.write_bytes(whole)
    shutil.copy(shards / "train-000003.tar", shards / "added.tar")
    (shards / "train-000000.tar").unlink()
    assert len(embed_on_ray(shards, out, model=open_clip_folder).skipped) == 1
    assert without_ray[4:] == ["added.tar", "train-000002.tar"]
    assert_as_one_process(out, shards, model)
    with pytest.raises(UserError, match="not empty"):
        embed_on_ray(shards, out, model=open_clip_folder)


def test_a_stop_while_parts_are_numbered_loses_none(photos, model, open_clip_folder, tmp_path, without_ray):
    def stop_once(path, target):
        if Path(target).name == "img_emb_02.npy":
            raise KeyboardInterrupt
        os.replace(path, target)  # noqa: PTH105

    pack(photos, tmp_path / "shards", shard_size=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", stop_once)
        with pytest.raises(KeyboardInterrupt):
            embed_on_ray(tmp_path / "shards", tmp_path / "out", model=open_clip_folder)
    assert not is_embeddings(tmp_path / "out")
    assert embed_on_ray(tmp_path / "shards", tmp_path / "out", model=open_clip_folder).count == len(without_ray) == 12
    assert_as_one_process(tmp_path / "out", tmp_path / "shards", model)


def test_mistakes_are_named_before_ray_starts(run, photos, tmp_path):
    assert "mmretrieval pack" in run("embed", photos, "--out", tmp_path / "out", "--ray", "local").err
    assert "--ray local" in run("embed", photos, "--out", tmp_path / "out", "--workers", 2).err


def test_gpus_are_preferred_and_shared():
    machines = [{"CPU": 2}, {"CPU": 128, "GPU": 8}, {"CPU": 128, "GPU": 8}, {}]
    assert plan_crew(machines, None, None) == Crew(64, 4, 0.25)
    assert plan_crew(machines, "cuda", 16) == Crew(16, 16, 1)
    assert plan_crew(machines[1:], "cpu", None) == Crew(64, 4, 0)
    with pytest.raises(UserError, match="offers a GPU"):
        plan_crew(machines[:1], "cuda", None)


@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(0, 8)), min_size=1, max_size=5), st.none() | st.integers(1, 50)
)
def test_every_planned_worker_has_room(machines, workers):
    crew = plan_crew([{"CPU": cores, "GPU": gpus} for cores, gpus in machines], None, workers)
    room = sum(
        min(int(cores / crew.cores + 1e-9), gpus * int(1 / crew.gpus + 1e-9) if crew.gpus else np.inf)
        for cores, gpus in machines
    )
    assert room >= crew.workers == (workers or crew.workers) > 0


def test_each_private_ray_has_a_token_of_its_own():
    loader, tokens = ray._raylet.AuthenticationTokenLoader.instance(), []
    for _ in range(2):
        with _private_settings():
            tokens.append(os.environ["RAY_AUTH_TOKEN"])
            assert loader.get_raw_token() == tokens[-1]
    assert tokens[0] != tokens[1]
