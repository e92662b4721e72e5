"""Starts the viewer, with all of Gradio that it does not need turned off."""

import re
from typing import Any
from urllib.parse import urlsplit

import gradio as gr
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from w2t_cli.viewer.desk import Desk
from w2t_cli.viewer.library import Library
from w2t_cli.viewer.page import build_page
from w2t_cli.viewer.panels import ASSETS
from w2t_hf.checkpoint import Checkpoint

LOOPBACK = ("127.0.0.1", "localhost", "::1")
# The page, Gradio's own scripts, and its queue. Gradio's routes for files, uploads and proxying are not among them.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|startup-events|cancel|queue/(join|data)|heartbeat/[\w-]+))"
)
# The browser then refuses any request to another host, whatever a later Gradio adds. Gradio needs inline scripts.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"


class Fence:
    def __init__(self, app: ASGIApp, *, is_local: bool) -> None:
        self.app, self.is_local = app, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        app = self.app
        if scope["type"] == "http":
            # A web page elsewhere could otherwise point its own name at this machine, and read the slides.
            if self.is_local and urlsplit(f"//{Headers(scope=scope).get('host', '')}").hostname not in LOOPBACK:
                app = PlainTextResponse("Open the viewer at 127.0.0.1 or localhost.", 403)
            elif not _ROUTES.fullmatch(scope["path"]):
                app = PlainTextResponse("Not found.", 404)
        await app(scope, receive, send_with_policy)


def serve(
    library: Library, checkpoint: Checkpoint, *, captioner: Checkpoint | None, host: str, port: int | None
) -> Any:
    """Returns the running page: see its `local_url`, `block_thread` and `close`."""
    page = build_page(Desk(library, checkpoint, captioner))
    theme = gr.themes.Default(
        primary_hue="blue", neutral_hue="slate", font=["Segoe UI", "Arial", "sans-serif"], font_mono=["monospace"]
    ).set(body_background_fill="*neutral_100", body_text_color_subdued="*neutral_500")
    # Each is given, so that no GRADIO_* variable can turn it on.
    off = dict.fromkeys(("share", "ssr_mode", "pwa", "mcp_server", "enable_monitoring", "run_history"), False)
    page.launch(
        server_name=host,
        server_port=port,
        theme=theme,
        css_paths=ASSETS / "viewer.css",
        footer_links=[],
        app_kwargs={"middleware": [Middleware(Fence, is_local=host in LOOPBACK)]},
        prevent_thread_lock=True,
        quiet=True,
        **off,
    )
    return page
