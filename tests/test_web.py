"""The HTTP API, what guards it, and the commands that start it."""

import base64
import io
import json
import os
import re
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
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
from mmretrieval.models.additions import Additions
from mmretrieval.web import messages, thumbnails
from mmretrieval.web.access import Access
from mmretrieval.web.folders import as_stored, list_folders
from mmretrieval.web.library import Libraries, Library
from mmretrieval.web.server import address_of, create_server, listen

LAUNCHER = Path(__file__).parents[1] / "apps" / "app.py"
PICTURE = tiny.encoded(tiny.picture(3, colour="yellow"))
UPLOAD = base64.b64encode(PICTURE).decode()


@contextmanager
def serving(*libraries, **access):
    """Yields the address of a real server."""
    with listen("127.0.0.1", 0) as listener:
        address = address_of(listener).rstrip("/")
        server = create_server(Libraries(libraries), Access(**access))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def client_of(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=60, verify=False)  # No certificates to load.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "photos").mkdir()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:06:30 14:05:00"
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
        with serving(Library("photos", index)) as address, client_of(address) as client:
            yield client


def id_of(index, name):
    return next(hit.id for hit in index.browse(100) if hit.path.endswith(name))


def picture_at(client, number, **params):
    return Image.open(io.BytesIO(client.get(f"/api/pictures/{number}", params=params).content))


@pytest.mark.parametrize("text, image", [("something red", None), ("", PICTURE), ("something red", PICTURE)], ids=bool)
def test_search_agrees_with_the_index(client, index, text, image):
    hits = client.post("/api/search", json={"text": text, "image": image and UPLOAD, "top": 5}).json()["hits"]
    expected = index.search(text, image=image, top=5)
    assert [(hit["id"], hit["path"]) for hit in hits] == [(hit.id, hit.path) for hit in expected]
    assert [hit["score"] for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def search(client, **query):
    return client.post("/api/search", json=query).raise_for_status().json()["hits"]


def ids(hits):
    return [hit["id"] if isinstance(hit, dict) else hit.id for hit in hits]


def test_a_picture_counts_the_same_as_a_file_an_id_and_a_vector(client, index):
    number = id_of(index, "00003.jpg")
    [vector] = client.post("/api/embed", json={"images": [UPLOAD]}).json()["images"]
    best = search(client, vector=vector)[0]
    assert (best["id"], best["captions"], best["label"]) == (number, ["a yellow picture", "something yellow"], "3")
    by_file, by_id, by_vector = (
        {hit["id"]: hit["score"] for hit in search(client, text="red", top=11, **picture) if hit["id"] != number}
        for picture in ({"image": UPLOAD}, {"like": number}, {"vector": vector})
    )
    assert [by_file, by_id] == [pytest.approx(by_vector, abs=1e-3)] * 2


def test_filters_and_things_to_avoid(client, index, folder):
    choices = client.get("/api/filters").json()["folders"]
    assert [(choice["name"], choice["count"]) for choice in choices] == [("colours.tar", 8), ("photos", 3)]
    assert {Path(hit["path"]).parent for hit in search(client, text="a", folder=choices[1]["path"])} == {
        folder / "photos"
    }
    [dated] = search(client, text="a", since="2019-06-30", until="2019-06-30")
    assert (dated["id"], dated["taken"]) == (id_of(index, "sideways.jpg"), "2019-06-30T14:05:00")
    assert ids(search(client, text="red", avoid=["blue"])) == ids(index.search("red", avoid=["blue"]))


def test_folders_are_listed_as_a_tree():
    def names(*folders):
        return [folder.name for folder in list_folders({str(Path(folder)): 1 for folder in folders})]

    assert names("/p", "/p/b", "/p/A x", "/p/A", "/p/A/z") == ["A", str(Path("A/z")), "A x", "b"]
    assert names("/p", "/q") == [str(Path("/p")), str(Path("/q"))]
    assert names() == names("/p") == []
    assert as_stored(messages.legible("/p/\udcff")) == "/p/\udcff"


def test_a_mark_refines_its_query_until_it_is_taken_back(client, index):
    before = ids(search(client, text="marked"))
    mark = {"query": "marked", "id": before[0]}
    assert client.post("/api/marks", json=mark | {"good": False}).status_code == 204
    assert index.marks("marked") == {before[0]: False}
    assert before[0] not in ids(search(client, text="marked"))
    assert ids(search(client, text="marked", marks=False)) == before
    client.post("/api/marks", json=mark | {"good": None})
    assert ids(search(client, text="marked")) == before


def knn(client, **query):
    """Posts as clip-retrieval's ClipClient does: every field, and no Content-Type."""
    fields = dict.fromkeys(("text", "image", "image_url", "embedding_input")) | {"indice_name": "photos"}
    fields |= {"deduplicate": True, "use_safety_model": True, "use_violence_detector": True, "use_mclip": False}
    fields |= {"aesthetic_score": 9, "aesthetic_weight": 0.5, "modality": "image", "num_images": 4, "num_result_ids": 4}
    return client.post("/knn-service", content=json.dumps(fields | query)).json()


def test_clip_retrievals_endpoints(client, index, model):
    assert client.get("/indices-list").json() == ["photos"]
    hits, expected = knn(client, text="red"), index.search("red", top=4)
    assert [(hit["id"], hit["image_path"]) for hit in hits] == [(hit.id, hit.path) for hit in expected]
    assert [hit["similarity"] for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-4)

    itself = index.hit(id_of(index, "00003.jpg"))
    for query in ({"image": UPLOAD}, {"embedding_input": model.encode_images([PICTURE])[0].tolist()}):
        assert knn(client, **query)[0]["id"] == itself.id
    assert client.post("/metadata", content=json.dumps({"ids": [itself.id], "indice_name": "photos"})).json() == [
        {"id": itself.id, "metadata": {"image_path": itself.path, "caption": "a yellow picture"}}
    ]
    assert "use photos" in knn(client, text="red", indice_name="laion5B")["detail"]
    assert "modality" in knn(client, text="red", modality="text")["detail"]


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
    documented = (LAUNCHER.parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert len(paths) == 10
    assert [path for path in paths if path.replace("{picture_id}", "ID") not in documented] == []


def test_pictures_are_upright_small_and_without_metadata(client, index):
    number = id_of(index, "sideways.jpg")
    assert picture_at(client, number, size="thumbnail").size == (256, 512)
    assert picture_at(client, number).size == (1024, 2048)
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
    assert len(search(client, like=number)) == 10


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
        ("search", {"vector": [1, 2]}, "have 32"),
        ("search", {"vector": [float("nan")] * 32}, "finite"),
        ("search", {"text": "x", "since": "June"}, "since: "),
        ("search", {"text": "x", "since": "2020-01-01", "until": "2019-01-01"}, "swap the two"),
        ("search", {"text": "x", "tags": ["nothing"]}, "nothing"),
        ("search", {"text": "x", "avoid": ["y"] * 17}, "at most 16"),
        ("search?index=other", {"text": "x"}, "no index named 'other'"),
        ("marks", {"query": "x", "id": 999, "good": True}, "no picture with the id 999"),
        ("marks", {"query": " ", "id": 1, "good": True}, "Marks belong to a search"),
        ("classify", {"labels": ["a", "b"]}, "nothing to classify"),
        ("classify", {"labels": ["a"], "like": 4}, "at least two labels"),
        ("classify", {"labels": ["a"] * 201, "like": 4}, "at most 200"),
        ("classify", {"labels": ["a", "b"], "vector": [0] * 32}, "zero"),
        ("embed", {"texts": ["a"] * 257}, "at most 256"),
    ],
)
def test_a_mistake_gets_one_sentence(client, route, body, cause):
    response = client.post(f"/api/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert response.is_client_error
    assert cause in response.json()["detail"]
    assert len(response.text) < 200


@pytest.mark.parametrize(
    "method, route, body, kind, cause",
    [
        ("POST", "/api/search", '{"text": "x"}', "x-www-form-urlencoded", "Content-Type: application/json"),
        ("POST", "/knn-service", "", "json", "no JSON object"),
        ("POST", "/api/search", '{"text":"x",}', "json", "not valid JSON at character 1"),
        ("GET", "/api/search?text=x", "", "json", "nothing to GET here"),
        ("GET", "/knn-service", "", "json", "nothing to GET here"),
        ("POST", "/config", "{}", "json", "nothing to POST here"),
    ],
)
def test_a_slip_with_curl_names_its_fix(client, method, route, body, kind, cause):
    response = client.request(method, route, content=body, headers={"Content-Type": f"application/{kind}"})
    assert response.is_client_error
    assert cause in response.json()["detail"]


def results_page(client, **query):
    return client.post("/gradio_api/run/search", json={"data": [query]}).json()["data"][0]


def test_avoiding_without_a_search_says_so(client):
    assert "Nothing is avoided" in results_page(client, avoid="red")
    assert "Nothing is avoided" not in results_page(client, avoid="red", q="blue")


def test_a_model_that_compares_pictures_only(photos, open_clip_folder, tmp_path):
    Additions(answers_text=False).write(shutil.copytree(open_clip_folder, tmp_path / "model"))
    update_index(photos, tmp_path / "index", model=tmp_path / "model", exact=True)
    with Index.open(tmp_path / "index", exact=True) as index:
        library = Library("faces", index)
        library.warm_up()
        with serving(library) as address, client_of(address) as client:
            assert client.get("/api/health").json()["answers_text"] is False
            assert "compares pictures only" in results_page(client)
            assert "no longer understands text" in results_page(client, q="red")
            assert results_page(client, like=1).count('class="tile"') == 11
            refused = client.post("/api/classify", json={"like": 1, "labels": ["red", "blue"]})
            assert "classify with one that reads text" in refused.json()["detail"]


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
            assert "never fetches" in knn(client, image_url=name)["detail"]
            for data in ([file], [{"vectors": [file]}]):
                assert "no file by path or URL" in client.post("/gradio_api/run/search", json={"data": data}).text
        assert client.get(f"/gradio_api/proxy={url}").status_code == 404
        assert select.select([bait], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "route, body", [("/api/search", {"text": "red"}), ("/gradio_api/run/search", {"data": [{"q": "red"}]})]
)
def test_clients_are_served_at_once(client, monkeypatch, route, body):
    everyone, search = threading.Barrier(8, timeout=30), Library.search

    def search_together(*arguments):
        everyone.wait()
        return search(*arguments)

    monkeypatch.setattr(Library, "search", search_together)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: client.post(route, json=body).status_code, range(8))) == {200}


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


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.site.example"])
def test_listening_beyond_loopback_needs_a_password_or_the_public_mode(host):
    with pytest.raises(UserError, match="set a password in MMRETRIEVAL_PASSWORD"):
        Access(host, password="")
    assert Access(host, password="secret").answers_to("nas.example:7860")
    assert not Access(host, "secret", public=["photos.example"]).answers_to("nas.example")


def test_the_commands_check_access_first(run, monkeypatch):
    monkeypatch.delenv("MMRETRIEVAL_PASSWORD", raising=False)
    assert "would show your pictures" in run("serve", "--index", "nowhere", "--host", "0.0.0.0").err
    assert "not a host name" in run("demo", "--public", "*").err


def test_a_password_guards_every_route(index):
    routes = ("/", "/config", "/theme.css", "/api/docs", "/api/health", "/api/pictures/4", "/indices-list")
    with serving(Library("photos", index), password="sésame:1") as address, client_of(address) as client:
        for route in (*routes, "/gradio_api/run/search", "/knn-service", "/nothing"):
            for wrong in (None, ("me", "old")):
                assert client.get(route, auth=wrong).status_code == client.post(route, auth=wrong).status_code == 401
        assert client.get("/", headers={"Authorization": "Basic x"}).headers["www-authenticate"].startswith("Basic")
        assert {client.get(route, auth=("anyone", "sésame:1")).status_code for route in routes} == {200}
        assert client.get("/config", auth=("", "sésame:1"), headers={"Origin": "http://a.example"}).status_code == 403

        guesses = [client.get("/", auth=("me", f"guess {number}")).status_code for number in range(10)]
        assert guesses == [401] * 9 + [429]
        assert client.get("/", auth=("me", "sésame:1")).status_code == 429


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
