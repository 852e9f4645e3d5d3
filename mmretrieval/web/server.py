"""The page and the API on one loopback port."""

import logging
import socket
import threading
import webbrowser
from contextlib import suppress

import gradio as gr
import uvicorn
from fastapi import Depends, FastAPI

from mmretrieval.encode.model import ModelLike
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath
from mmretrieval.search.query import Index
from mmretrieval.web import DEFAULT_PORT
from mmretrieval.web.api import NO_TELEMETRY, create_api
from mmretrieval.web.components import ASSETS
from mmretrieval.web.guard import Guard, refuse_files
from mmretrieval.web.library import Library
from mmretrieval.web.page import create_page, create_theme

log = logging.getLogger(__name__)


def serve(
    index: StrPath,
    *,
    port: int = DEFAULT_PORT,
    model: ModelLike | None = None,
    device: str | None = None,
    exact: bool = False,
    browser: bool = False,
) -> None:
    """Serves an index to this machine until it is interrupted. Port 0 is any free one."""
    with listen(port) as listener, Index.open(index, model=model, device=device, exact=exact) as opened:
        run(opened, listener, browser=browser)


def listen(port: int) -> socket.socket:
    """Takes the port, so that a busy one is known before any slow work."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = reason(error).partition(" (")[0]
        raise UserError(f"Cannot listen on port {port} ({cause}); choose another with --port.") from error
    # asyncio sets this only on sockets that it made. Without it, each small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(index: Index, listener: socket.socket, *, browser: bool) -> None:
    index.model.warm_up()
    server = create_server(index)
    address = "http://{}:{}/".format(*listener.getsockname())
    log.info("The page is at %s (Ctrl+C stops it).", address)
    if browser:  # On a thread, because a terminal's browser returns only when it is closed.
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    with suppress(KeyboardInterrupt):
        server.run([listener])


def create_server(index: Index) -> uvicorn.Server:
    config = uvicorn.Config(create_app(index), ws="none", proxy_headers=False, log_config=None, access_log=False)
    return uvicorn.Server(config)


def create_app(index: Index) -> FastAPI:
    """The page and the API as one ASGI application.

    The page is mounted and never launched, so there is no share tunnel, and no setting is left to the environment.
    """
    library = Library(index)
    app = create_api(library)
    app.add_middleware(Guard)
    return gr.mount_gradio_app(
        app,
        create_page(library),
        "/",
        theme=create_theme(),
        css_paths=ASSETS / "page.css",
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=[],
        root_path="",
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        show_error=False,
        app_kwargs={"dependencies": [Depends(refuse_files)], "telemetry": NO_TELEMETRY},
    )
