"""The HTTP API."""

import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from servers import LAUNCHER, PICTURE, UPLOAD, client_of, knn, results_page, serving

from mmretrieval import Classifier, Index, update_index
from mmretrieval.models.additions import Additions
from mmretrieval.web import messages, thumbnails
from mmretrieval.web.folders import as_stored, list_folders
from mmretrieval.web.library import Library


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
            assert "no longer understands text" in refused.json()["detail"]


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
