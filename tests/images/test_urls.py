"""Image URLs, against a mock host that the tests start on loopback."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.images.front import Front, file_of, noise, part, pixels
from tp_engine.errors import InputError
from tp_engine.frontend.images import fetching

IMAGE = noise(16, 24)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].split(":")[0], self.path))
        port = self.server.server_port
        redirects = {"/near": "/image", "/far": f"http://other.test:{port}/image", "/loop": "/loop"}
        self.send_response(302 if self.path in redirects else 404 if self.path == "/absent" else 200)
        if self.path in redirects:
            self.send_header("Location", redirects[self.path])
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(file_of(IMAGE))
            while self.path == "/drip" and not self.server.is_over.wait(0.02):
                self.wfile.write(b"x")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(monkeypatch):
    """The mock host. Every name resolves to it, so no test can reach anything else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.is_over = [], threading.Event()
        server.part = lambda name, path: part(f"http://{name}:{server.server_port}{path}")
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", server.server_address)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: found)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()


def test_nothing_is_fetched_by_default(tmp_path, host):
    with pytest.raises(InputError, match="unless allowed_media_domains lists its host"):
        Front(tmp_path, "qwen3_vl").ask(host.part("127.0.0.1", "/image"))
    assert host.seen == []


@pytest.mark.parametrize("listed", [["127.0.0.1"], ["localhost"], ["Images.test", "127.0.0.1"]])
def test_a_listed_host_is_fetched(tmp_path, host, listed):
    request = Front(tmp_path, "qwen3_vl", allowed_media_domains=listed).ask(host.part(listed[0], "/near"))
    assert np.array_equal(pixels(request.spans[0]), IMAGE)
    assert host.seen == [(listed[0].lower(), "/near"), (listed[0].lower(), "/image")]


@pytest.mark.parametrize(
    ("name", "path", "message", "requests"),
    [
        ("other.test", "/image", "does not list", 0),
        ("localhost.other.test", "/image", "does not list", 0),
        ("localhost@other.test", "/image", "does not list", 0),
        ("images.test", "/image", "not public", 0),
        ("localhost", "/far", "other.test, which allowed_media_domains does not list", 1),
        ("localhost", "/loop", "more than 5 redirects", 6),
        ("localhost", "/absent", "answered 404", 1),
    ],
)
def test_refusals(tmp_path, host, name, path, message, requests):
    front = Front(tmp_path, "qwen3_vl", allowed_media_domains=["localhost", "images.test"])
    with pytest.raises(InputError, match=message):
        front.ask(host.part(name, path))
    assert len(host.seen) == requests


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_BYTES", 100, "larger than the limit"), ("MAX_SECONDS", 0.3, "within 0.3")],
)
def test_an_endless_download_is_ended(tmp_path, host, monkeypatch, limit, value, message):
    monkeypatch.setattr(fetching, limit, value)
    with pytest.raises(InputError, match=message):
        Front(tmp_path, "qwen3_vl", allowed_media_domains=["localhost"]).ask(host.part("localhost", "/drip"))
