"""Open a directory in a Chromium that can reach no other host."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from tools.environments import find_program

_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


@contextmanager
def open_browser(directory: Path) -> Iterator[tuple[Browser, str]]:
    """Yield the browser and the URL of `directory`."""
    handler = partial(_QuietHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            path = find_program("chromium")
            browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE_FLAGS)
            yield browser, f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
