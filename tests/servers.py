"""A real server over a small library, and ways to call it."""

import base64
import json
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import tiny

from mmretrieval.web.access import Access
from mmretrieval.web.library import Libraries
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


def knn(client, **query):
    """Posts as clip-retrieval's ClipClient does: every field, and no Content-Type."""
    fields = dict.fromkeys(("text", "image", "image_url", "embedding_input")) | {"indice_name": "photos"}
    fields |= {"deduplicate": True, "use_safety_model": True, "use_violence_detector": True, "use_mclip": False}
    fields |= {"aesthetic_score": 9, "aesthetic_weight": 0.5, "modality": "image", "num_images": 4, "num_result_ids": 4}
    return client.post("/knn-service", content=json.dumps(fields | query)).json()


def results_page(client, **query):
    return client.post("/gradio_api/run/search", json={"data": [query]}).json()["data"][0]
