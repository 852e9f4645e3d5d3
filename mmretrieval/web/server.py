"""The page and the API on one port."""

import logging
import os
import socket
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import gradio as gr
import uvicorn
from fastapi import Depends, FastAPI

from mmretrieval.encode.model import ModelLike
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute
from mmretrieval.search.query import Index
from mmretrieval.web import DEFAULT_HOST, DEFAULT_PORT
from mmretrieval.web.access import Access
from mmretrieval.web.api import NO_TELEMETRY, create_api
from mmretrieval.web.clip_retrieval import clip_retrieval_routes
from mmretrieval.web.components import ASSETS
from mmretrieval.web.guard import Guard, nothing_here, refuse_files
from mmretrieval.web.library import Libraries, Library
from mmretrieval.web.page import create_page, create_theme

log = logging.getLogger(__name__)


def serve(
    index: StrPath | Sequence[StrPath],
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    password: str | None = None,
    public: Sequence[str] = (),
    model: ModelLike | None = None,
    device: str | None = None,
    exact: bool = False,
    browser: bool = False,
) -> None:
    """Serves an index, or two side by side, until it is interrupted. Port 0 is any free one.

    A `host` beyond loopback needs a `password`, or `public`: the host names under which everyone may read the index.
    """
    access, folders = Access(host, password, public), _named(index)
    with listen(host, port) as listener, ExitStack() as stack:
        libraries = Libraries(
            Library(name, stack.enter_context(Index.open(folder, model=model, device=device, exact=exact)))
            for name, folder in folders.items()
        )
        run(libraries, access, listener, browser=browser)


def _named(index: StrPath | Sequence[StrPath]) -> dict[str, StrPath]:
    folders = [index] if isinstance(index, str | os.PathLike) else index
    if len(folders) not in (1, 2):
        raise UserError(f"Cannot serve {len(folders)} indexes; give one, or two to compare.")
    named = {absolute(folder).name: folder for folder in folders}
    if len(named) < len(folders):
        return {f"{absolute(folder).name}-{number}": folder for number, folder in enumerate(folders, 1)}
    return named


def listen(host: str, port: int) -> socket.socket:
    """Takes the port, so that a busy one is known before any slow work."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = reason(error).partition(" (")[0]
        raise UserError(f"Cannot listen on port {port} of {host} ({cause}); change --port or --host.") from error
    # asyncio sets this only on sockets that it made. Without it, each small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    """Where this machine reaches the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def run(libraries: Libraries, access: Access, listener: socket.socket, *, browser: bool) -> None:
    for library in libraries:
        library.warm_up()
    server, address = create_server(libraries, access), address_of(listener)
    log.info("The page is at %s (Ctrl+C stops it).", address)
    if access.public:
        log.info("It is public, and read-only, as %s.", " and ".join(access.public))
    if access.password:
        log.info("It asks for the password, with any user name. Plain HTTP does not encrypt that.")
    if browser:  # On a thread, because a terminal's browser returns only when it is closed.
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    with suppress(KeyboardInterrupt):
        server.run([listener])


def create_server(libraries: Libraries, access: Access) -> uvicorn.Server:
    app = create_app(libraries, access)
    return uvicorn.Server(uvicorn.Config(app, ws="none", proxy_headers=False, log_config=None, access_log=False))


def create_app(libraries: Libraries, access: Access) -> FastAPI:
    """The page and the API as one ASGI application.

    The page is mounted and never launched, so there is no share tunnel, and no setting is left to the environment.
    """
    app = create_api(libraries, read_only=bool(access.public))
    app.include_router(clip_retrieval_routes(libraries))
    app.add_middleware(Guard, access)
    return gr.mount_gradio_app(
        app,
        create_page(libraries, read_only=bool(access.public)),
        "/",
        theme=create_theme(),
        css_paths=sorted(ASSETS.glob("*.css")),
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=[],
        root_path="",
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        show_error=False,
        app_kwargs={
            "dependencies": [Depends(refuse_files)],
            "telemetry": NO_TELEMETRY,
            # Mounted at the root, Gradio gets whatever the API has no route or no method for.
            "exception_handlers": {404: nothing_here, 405: nothing_here},
        },
    )
