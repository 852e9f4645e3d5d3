"""What keeps a library private: who may ask, which routes exist, and what the browser may do with an answer."""

import re

from fastapi import HTTPException, Request, Response
from gradio_client.utils import is_file_obj, traverse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmretrieval.web.api import refuse
from mmretrieval.web.messages import MAX_REQUEST_BYTES

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
# Gradio also has routes that store uploads, serve files by path, proxy URLs and edit code. The page needs none.
_ROUTES = re.compile(r"/|/config|/theme\.css|/favicon\.ico|/(api|assets|static|gradio_api/run)/.*")
_HEADERS = {
    # Gradio's scripts are inline and build functions from text, but all that they load or send stays on this host.
    "Content-Security-Policy": (
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """ASGI middleware in front of every route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        objection = None if scope["type"] == "lifespan" else _objection(Request(scope))
        await (objection or self._app)(scope, receive, send_guarded)


def _objection(request: Request) -> Response | None:
    # A web site can point its own name at 127.0.0.1, but it cannot change the Host header that this sends.
    if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
        return refuse(403, "This server does not answer to that name; use localhost or 127.0.0.1.")
    if _is_from_another_site(request):
        return refuse(403, "Other sites may not use this server; open its own page.")
    if not _ROUTES.fullmatch(request.scope["path"]):
        return refuse(404, "There is nothing here; /api/openapi.json lists the endpoints.")
    if "transfer-encoding" in request.headers:
        return refuse(411, "The request does not state its size; send it with a Content-Length.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return refuse(413, f"The request is larger than the limit of {MAX_REQUEST_BYTES // 10**6} MB; send less.")
    return None


def _is_from_another_site(request: Request) -> bool:
    headers = request.headers
    if request.method == "GET" and request.scope["path"] == "/" and headers.get("sec-fetch-dest") == "document":
        return False  # Following a link to the page shows the other site nothing.
    own = f"http://{headers['host']}"
    return headers.get("origin", own) != own or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


async def refuse_files(request: Request) -> None:
    """Runs before each of Gradio's routes. It would download any input that looks like a file, even a text box's."""

    def found(_: object) -> None:
        raise HTTPException(400, "The page takes no file by path or URL; send the picture to /api/embed.")

    if request.method == "POST":
        try:
            traverse(await request.json(), found, is_file_obj)
        except ValueError as error:
            raise HTTPException(400, "The request is not JSON; use the page, or the endpoints under /api.") from error
