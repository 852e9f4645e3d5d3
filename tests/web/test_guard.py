"""Who may reach the server, and what they cannot make it do."""

import select
import socket

import pytest
from servers import PICTURE, client_of, knn, serving

from mmretrieval import UserError
from mmretrieval.web import messages
from mmretrieval.web.access import Access
from mmretrieval.web.library import Library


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
