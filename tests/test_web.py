"""The HTTP API, what guards it, and the commands that start it."""

import base64
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image

import mmretrieval
from mmretrieval import Classifier, Index, UserError, update_index
from mmretrieval.web import messages, thumbnails
from mmretrieval.web.library import Library
from mmretrieval.web.server import create_server, listen

LAUNCHER = Path(__file__).parents[1] / "apps" / "app.py"
PICTURE = tiny.encoded(tiny.picture(3, colour="yellow"))
UPLOAD = base64.b64encode(PICTURE).decode()


@contextmanager
def serving(index):
    """Yields the address of a real server."""
    with listen(0) as listener:
        address = "http://{}:{}".format(*listener.getsockname())
        server = create_server(index)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "photos").mkdir()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    tiny.picture(100, (2400, 1200)).save(folder / "photos" / "sideways.jpg", exif=exif)
    tiny.picture(101).save(folder / "photos" / "changing.jpg")
    tiny.picture(102).save(folder / "photos" / "vanishing.jpg")
    tiny.write_colour_shard(folder / "colours.tar", 8)
    return folder


@pytest.fixture(scope="module")
def index(folder, model):
    update_index([folder / "photos", folder / "colours.tar"], folder / "index", model=model)
    with Index.open(folder / "index", model=model) as opened:
        yield opened


@pytest.fixture(scope="module")
def client(index, folder):
    """A client of a server whose environment asks Gradio for everything that a private library must not have."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SHARE", "ANALYTICS_ENABLED", "RUN_HISTORY", "MCP_SERVER", "SSR_MODE", "VIBE_MODE"):
            patch.setenv(f"GRADIO_{name}", "True")
        patch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
        patch.setenv("GRADIO_ALLOWED_PATHS", str(folder))
        patch.setenv("GRADIO_ROOT_PATH", "/elsewhere")
        with serving(index) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
            yield client


def id_of(index, name):
    return next(number for number, sample in index.first(100).items() if sample.path.endswith(name))


def picture_at(client, number, **params):
    return Image.open(io.BytesIO(client.get(f"/api/pictures/{number}", params=params).content))


@pytest.mark.parametrize("text, image", [("something red", None), ("", PICTURE), ("something red", PICTURE)], ids=bool)
def test_search_agrees_with_the_index(client, index, text, image):
    hits = client.post("/api/search", json={"text": text, "image": image and UPLOAD, "top": 5}).json()["hits"]
    expected = index.search(text, image=image, top=5)
    assert [(hit["id"], hit["path"]) for hit in hits] == [(hit.id, hit.path) for hit in expected]
    assert [hit["score"] for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def test_a_picture_finds_itself_by_id_and_by_vector(client, index):
    number = id_of(index, "00003.jpg")
    [vector] = client.post("/api/embed", json={"images": [UPLOAD]}).json()["images"]
    for query in ({"like": number}, {"vector": vector}):
        best = client.post("/api/search", json=query).json()["hits"][0]
        assert (best["id"], best["captions"], best["label"]) == (number, ["a yellow picture", "something yellow"], "3")


def test_embed_agrees_with_the_model_and_passes_on_its_notices(client, model):
    answer = client.post("/api/embed", json={"texts": ["red", "红色"]}).json()
    np.testing.assert_allclose(answer["texts"], model.encode_texts(["red", "红色"]), atol=1e-4)
    assert "only English" in answer["notices"][0]


def test_classify_agrees_with_the_classifier(client, model):
    labels, templates = ["red", "yellow", "blue"], ["a {} picture"]
    [expected] = Classifier(labels, templates=templates, model=model).predict([PICTURE])
    for picture in ({"image": UPLOAD}, {"vector": (3 * model.encode_images([PICTURE])[0]).tolist()}):
        guesses = client.post("/api/classify", json={"labels": labels, "templates": templates, **picture}).json()
        scores = {guess["label"]: guess["score"] for guess in guesses["guesses"]}
        assert scores == pytest.approx({guess.label: guess.score for guess in expected}, abs=1e-3)


def test_health_and_the_description(client):
    assert client.get("/api/health").json()["count"] == 11
    paths = client.get("/api/openapi.json").json()["paths"]
    assert {path.split("/")[2] for path in paths} == {"search", "classify", "embed", "pictures", "health"}


def test_pictures_are_upright_small_and_without_metadata(client, index):
    number = id_of(index, "sideways.jpg")
    assert picture_at(client, number, size="thumbnail").size == (240, 480)
    assert picture_at(client, number).size == (960, 1920)
    assert not picture_at(client, number).getexif()
    assert picture_at(client, id_of(index, "00003.jpg")).size == (64, 48)


def test_a_thumbnail_is_kept_until_its_file_changes(client, index, folder):
    number = id_of(index, "changing.jpg")
    address = f"/api/pictures/{number}?size=thumbnail"
    known = {"If-None-Match": client.get(address).headers["etag"]}
    assert client.get(address, headers=known).status_code == 304
    tiny.picture(0, (30, 20)).save(folder / "photos" / "changing.jpg")
    assert client.get(address, headers=known).status_code == 200
    assert picture_at(client, number, size="thumbnail").size == (30, 20)
    assert thumbnails._kept.cache_info().maxsize


def test_a_missing_picture_is_not_found_but_still_finds_its_like(client, index, folder):
    number = id_of(index, "vanishing.jpg")
    (folder / "photos" / "vanishing.jpg").unlink()
    assert [client.get(f"/api/pictures/{n}").status_code for n in (number, 999, -1, 10**30)] == [404] * 4
    assert client.post("/api/search", json={"like": number}).json()["hits"][0]["id"] == number


@pytest.mark.parametrize(
    "route, body, cause",
    [
        ("search", {}, "nothing to search for"),
        ("search", {"text": "x" * 1001}, "at most 1000 characters"),
        ("search", {"text": "x", "top": 1001}, "less than or equal to 1000"),
        ("search", {"text": "\ud800"}, "text: "),
        ("search", {"txet": "x"}, "txet"),
        ("search", {"image": "AAAA"}, "not a picture"),
        ("search", {"image": UPLOAD, "like": 1}, "only one of"),
        ("search", {"like": 999}, "no picture with the id 999"),
        ("search", {"vector": [1, 2]}, "takes 32"),
        ("search", {"vector": [float("nan")] * 32}, "finite"),
        ("classify", {"labels": ["a", "b"]}, "nothing to classify"),
        ("classify", {"labels": ["a"], "like": 4}, "at least two labels"),
        ("classify", {"labels": ["a"] * 201, "like": 4}, "at most 200"),
        ("classify", {"labels": ["a", "b"], "vector": [0] * 32}, "not all zero"),
        ("embed", {"texts": ["a"] * 257}, "at most 256"),
    ],
)
def test_a_mistake_gets_one_sentence(client, route, body, cause):
    response = client.post(f"/api/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert response.is_client_error
    assert cause in response.json()["detail"]
    assert len(response.text) < 200


def test_a_request_must_be_small_and_say_so(client):
    response = client.post("/api/embed", content=bytes(messages.MAX_REQUEST_BYTES + 1))
    assert (response.status_code, "40 MB" in response.text) == (413, True)
    assert client.post("/api/embed", content=iter([b"{}"])).status_code == 411


@pytest.mark.parametrize("path", ["/", "/config", "/api/health", "/api/pictures/4"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_other_sites_are_refused(client, path, headers):
    response = client.get(path, headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_a_link_from_another_site_opens_the_page(client):
    response = client.get("/?q=cat", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_the_environment_opens_nothing(client, folder):
    config = client.get("/config").json()
    assert client.base_url.host == "127.0.0.1"
    assert not any(config[name] for name in ("analytics_enabled", "run_history", "mcp_server"))
    assert config["root"] == str(client.base_url).rstrip("/")
    assert client.get(f"/gradio_api/file={folder}/photos/sideways.jpg").status_code == 404
    for route in ("upload", "vibe-code", "queue/join", "process_recording"):
        assert client.post(f"/gradio_api/{route}", files={"files": PICTURE}).status_code == 404


def test_a_url_or_a_path_from_a_client_is_never_opened(client, folder):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.jpg"
        for name in (url, str(folder / "photos" / "sideways.jpg")):
            file = {"path": name, "meta": {"_type": "gradio.FileData"}}
            assert client.post("/api/search", json={"image": name}).is_client_error
            for data in ([file, None], ["", {"vector": [file]}]):
                assert "no file by path or URL" in client.post("/gradio_api/run/search", json={"data": data}).text
        assert client.get(f"/gradio_api/proxy={url}").status_code == 404
        assert select.select([bait], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "route, body", [("/api/search", {"text": "red"}), ("/gradio_api/run/search", {"data": ["red", None]})]
)
def test_clients_are_served_at_once(client, monkeypatch, route, body):
    everyone, search = threading.Barrier(8, timeout=30), Library.search

    def search_together(library, request):
        everyone.wait()
        return search(library, request)

    monkeypatch.setattr(Library, "search", search_together)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: client.post(route, json=body).status_code, range(8))) == {200}


def test_a_busy_port_is_one_sentence(client, folder):
    port = client.base_url.port
    for start in (mmretrieval.serve, mmretrieval.demo):
        with pytest.raises(UserError, match=rf"^Cannot listen on port {port} \([^(]+\); choose another with --port.$"):
            start(folder, port=port)


def test_demo_keeps_one_index_a_folder_in_the_cache(photos, model, cache, monkeypatch):
    served = []
    monkeypatch.setattr("mmretrieval.web.demo.run", lambda index, *_, browser: served.append((len(index), browser)))
    before = sorted(photos.parent.rglob("*"))
    mmretrieval.demo(photos, model=model, port=0)
    assert sorted(photos.parent.rglob("*")) == before
    (photos / "00.jpg").unlink()
    mmretrieval.demo(photos, model=model, port=0, browser=False)
    mmretrieval.demo(model=model, port=0)
    assert served == [(12, True), (11, False), (20, True)]
    assert len(list((cache / "demos").iterdir())) == 2


def test_demo_checks_the_folder_before_the_model(tmp_path):
    with pytest.raises(UserError, match="typo does not exist"):
        mmretrieval.demo(tmp_path / "typo", model="no such model", port=0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_launcher_serves_until_it_is_interrupted(index, folder):
    environment = os.environ | {"MMRETRIEVAL_INDEX": str(folder / "index"), "GRADIO_SERVER_PORT": "0"}
    with subprocess.Popen([sys.executable, LAUNCHER], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[0] for line in process.stderr if (match := re.search(r"http://127\S+", line)))
            assert httpx.get(f"{address}api/health", trust_env=False, timeout=60).json()["count"] == len(index)
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
