import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.dashboard.browser import Browser
from tests.postgres import engine, postgres  # noqa: F401


@pytest.fixture(scope="package")
def chromium():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.driver.get("about:blank")
    assert not chromium.errors()


@pytest.fixture
def page(relay, browser):
    browser.log_in(relay.url, relay.token)
    return browser


class Elsewhere(ThreadingHTTPServer):
    """Another web server on this host, which notes who calls."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Blank)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.connections, self.requests = 0, {}

    def verify_request(self, *_):
        self.connections += 1
        return True


class _Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path] = self.headers
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><body>Elsewhere")

    def log_message(self, *_):
        pass


@pytest.fixture
def elsewhere():
    with Elsewhere() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
