"""The commands and the launcher that start a server."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time

import pytest
from servers import LAUNCHER, client_of, results_page

import mmretrieval
from mmretrieval import UserError, update_index
from mmretrieval.web import messages


def test_a_busy_port_is_one_sentence(client, folder):
    port = client.base_url.port
    for start in (mmretrieval.serve, mmretrieval.demo):
        with pytest.raises(UserError, match=rf"^Cannot listen on port {port} of 127.0.0.1 \([^(]+\); change --port"):
            start(folder, port=port)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_demo_keeps_one_index_a_folder_in_the_cache(photos, model, cache, monkeypatch):
    def run(libraries, *_, browser):
        wait_for(lambda: libraries.first.health().indexing is None)
        served.append((libraries.first.name, libraries.first.health().count, browser))

    served, earlier = [], set(cache.glob("demos/*"))
    monkeypatch.setattr("mmretrieval.web.demo.run", run)
    before = sorted(photos.parent.rglob("*"))
    mmretrieval.demo(photos, model=model, port=0)
    assert sorted(photos.parent.rglob("*")) == before
    (photos / "00.jpg").unlink()
    mmretrieval.demo(photos, model=model, port=0, browser=False)
    assert served == [("photos", 12, True), ("photos", 11, False)]
    assert len(set(cache.glob("demos/*")) - earlier) == 1


@pytest.mark.parametrize("failure", [None, UserError("The disk is full; free some space.")])
def test_demo_serves_while_it_indexes(photos, model, monkeypatch, failure):
    served = threading.Event()

    def endless_update(*arguments, on_progress, **settings):
        update_index(*arguments, **settings)
        while not (failure and served.is_set()):  # Only stopping the demo ends this.
            on_progress(12, 99)
            time.sleep(0.01)
        raise failure

    def run(libraries, *_, browser):
        assert libraries.first.health().indexing == messages.Indexing(done=12, total=99)
        assert len(libraries.first.search(messages.SearchRequest(text="red")).hits) == 10
        served.set()
        wait_for(lambda: libraries.first.health().indexing.failure == (failure and str(failure)))

    monkeypatch.setattr("mmretrieval.web.demo.update_index", endless_update)
    monkeypatch.setattr("mmretrieval.web.demo.run", run)
    mmretrieval.demo(photos, model=model, port=0)
    assert served.is_set()


def test_demo_refuses_a_folder_that_is_missing_or_empty(tmp_path, model):
    with pytest.raises(UserError, match="typo does not exist"):
        mmretrieval.demo(tmp_path / "typo", model="no such model", port=0)
    with pytest.raises(UserError, match="no pictures"):
        mmretrieval.demo(tmp_path, model=model, port=0)


def test_two_indexes_get_different_names(folder, index, monkeypatch):
    served = []
    monkeypatch.setattr("mmretrieval.web.server.run", lambda libraries, *_, browser: served.extend(libraries))
    mmretrieval.serve([folder / "index"] * 2, port=0)
    assert [library.name for library in served] == ["index-1", "index-2"]
    with pytest.raises(UserError, match="give one, or two"):
        mmretrieval.serve([folder / "index"] * 3, port=0)


def test_the_launcher_takes_a_blank_setting_for_its_default(monkeypatch):
    for name in ("GRADIO_SERVER_NAME", "GRADIO_SERVER_PORT", "MMRETRIEVAL_PICTURES", "MMRETRIEVAL_MODEL"):
        monkeypatch.setenv(name, "")
    started = {}
    monkeypatch.setattr(mmretrieval, "demo", lambda folder, **settings: started.update(settings, folder=folder))
    runpy.run_path(str(LAUNCHER))["main"]()
    assert started.items() >= {"folder": None, "model": "quality", "host": "127.0.0.1", "port": 7860}.items()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_launcher_is_public_and_read_only_as_a_space(model):
    host = "me-photos.hf.space"
    space = {"SYSTEM": "spaces", "SPACE_ID": "me/photos", "SPACE_HOST": host, "GRADIO_SERVER_PORT": "0"}
    environment = os.environ | space | {"GRADIO_SERVER_NAME": "127.0.0.1", "MMRETRIEVAL_MODEL": model.name}
    with subprocess.Popen([sys.executable, LAUNCHER], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = client_of(
                next(match[0] for line in process.stderr if (match := re.search(r"http://127\S+", line)))
            )
            client.headers.update({"Host": host, "X-Forwarded-Proto": "https", "Origin": f"https://{host}"})
            wait_for(lambda: client.get("/api/health").json()["count"] == 20)
            assert client.get("/config").json()["root"] == f"https://{host}"
            framed = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"})
            assert (framed.status_code, "frame-ancestors" in framed.headers["content-security-policy"]) == (200, False)
            assert client.get("/", headers={"Host": "other.hf.space"}).status_code == 403

            assert client.post("/api/marks", json={"query": "red", "id": 1, "good": True}).status_code == 403
            results = results_page(client, q="red")
            assert (results.count('class="tile"'), results.count('class="votes"')) == (20, 0)
        finally:
            process.send_signal(signal.SIGINT)
        assert ("Traceback" in process.stderr.read(), process.wait()) == (False, 0)
