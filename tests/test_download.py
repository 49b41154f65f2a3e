"""Downloads, against a server of our own on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from privtune import data
from privtune.data import adult, amazon, cifar10, cifar10c
from privtune.data.download import Remote, download
from privtune.errors import MissingData
from test_adult import PLAIN

CONTENT = PLAIN.encode() * 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = {"/wrong": CONTENT[::-1], "/page": b"\n<!DOCTYPE html><p>Over quota"}.get(self.path, CONTENT)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if self.path == "/cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.delenv("PRIVTUNE_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, checksum = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(CONTENT).hexdigest()
        yield lambda path, name="file.bin": Remote(name, address + path, checksum)
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/cut", "cut short"), ("/wrong", "wrong checksum"), ("/page", "web page"), ("/gone", "status 404")],
)
def test_a_failed_download_leaves_no_file_and_says_what_to_do(remote, tmp_path, path, cause):
    with pytest.raises(MissingData, match=cause) as caught:
        download(remote(path), tmp_path, wanted="file.bin")
    assert list(tmp_path.iterdir()) == []
    assert remote(path).url in str(caught.value) and str(tmp_path / "file.bin") in str(caught.value)
    assert download(remote("/good"), tmp_path, wanted="file.bin").read_bytes() == CONTENT


def test_load_downloads_what_is_missing_and_reads_it(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(adult, "REMOTE", remote("/good", "adult.csv"))
    assert data.load("adult", tmp_path).summary()["rows"] == 3000


@pytest.mark.parametrize("reader", [amazon, cifar10, cifar10c])
def test_each_reader_finds_what_it_fetched(remote, tmp_path, monkeypatch, reader):
    if reader is cifar10c:
        monkeypatch.setattr(reader, "REMOTE", remote("/good", reader.REMOTE.name))
    else:
        monkeypatch.setattr(
            reader, "REMOTES", {key: remote("/good", each.name) for key, each in reader.REMOTES.items()}
        )
    assert not reader.find(tmp_path)
    reader.fetch(tmp_path)
    assert reader.find(tmp_path)
