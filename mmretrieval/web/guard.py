"""What keeps a library private: who may ask, which routes exist, and what the browser may do with an answer."""

import re

from fastapi import HTTPException, Request, Response
from gradio_client.utils import is_file_obj, traverse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmretrieval.web.access import Access
from mmretrieval.web.api import refuse
from mmretrieval.web.messages import MAX_REQUEST_BYTES

# Gradio also has routes that store uploads, serve files by path, proxy URLs and edit code. The page needs none.
_ROUTES = re.compile(
    r"/|/config|/theme\.css|/favicon\.ico|/(api|assets|static|gradio_api/run)/.*|/knn-service|/indices-list|/metadata"
    r"|/gradio_api/app_id"  # A page that has lost its server stays dead until this answers.
)
# Gradio's scripts are inline and build functions from text, but all that they load or send stays on this host.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'"
_ASK_FOR_PASSWORD = {"WWW-Authenticate": 'Basic realm="mmretrieval", charset="UTF-8"'}


class Guard:
    """ASGI middleware in front of every route."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        # A Space shows its page in a frame. Nothing on a public page is worth tricking a click for.
        self._shown_in = ("document", "iframe") if access.public else ("document",)
        self._headers = {
            "Content-Security-Policy": _POLICY if access.public else f"{_POLICY}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        objection = None
        if scope["type"] != "lifespan":
            request = Request(scope)
            objection = self._wrong_site(request) or self._wrong_password(request) or _wrong_request(request)
        await (objection or self._app)(scope, receive, send_guarded)

    def _wrong_site(self, request: Request) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not self._access.answers_to(host):
            names = " or ".join(self._access.public or ["localhost", "127.0.0.1"])
            return refuse(403, f"This server does not answer to that name; use {names}.")
        if (request.method, request.scope["path"]) == ("GET", "/") and headers.get("sec-fetch-dest") in self._shown_in:
            return None  # Following a link to the page shows the other site nothing.
        own_origins = (None, f"http://{host}", f"https://{host}")  # A proxy in front may speak TLS.
        if headers.get("origin") in own_origins and headers.get("sec-fetch-site") in (None, "none", "same-origin"):
            return None
        return refuse(403, "Other sites may not use this server; open its own page.")

    def _wrong_password(self, request: Request) -> Response | None:
        password, client = self._access.password, request.client.host if request.client else ""
        if password and password.has_guessed_too_often(client):
            return refuse(429, "There were too many wrong passwords; try again in a minute.", {"Retry-After": "60"})
        if password and not password.admits(client, request.headers.get("authorization", "")):
            return refuse(401, "This server has a password; give it with any user name.", _ASK_FOR_PASSWORD)
        return None


def _wrong_request(request: Request) -> Response | None:
    if not _ROUTES.fullmatch(request.scope["path"]):
        return nothing_here(request)
    if "transfer-encoding" in request.headers:
        return refuse(411, "The request does not state its size; send it with a Content-Length.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return refuse(413, f"The request is larger than the limit of {MAX_REQUEST_BYTES // 10**6} MB; send less.")
    return None


def nothing_here(request: Request, _: Exception | None = None) -> Response:
    return refuse(404, f"There is nothing to {request.method} here; /api/docs lists the endpoints and their methods.")


async def refuse_files(request: Request) -> None:
    """Runs before each of Gradio's routes. It would download any input that looks like a file, even a text box's."""

    def found(_: object) -> None:
        raise HTTPException(400, "The page takes no file by path or URL; send the picture to /api/embed.")

    if request.method == "POST":
        try:
            traverse(await request.json(), found, is_file_obj)
        except ValueError as error:
            raise HTTPException(400, "The request is not JSON; use the page, or the endpoints under /api.") from error
