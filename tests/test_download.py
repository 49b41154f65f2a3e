"""Downloads, against a server of our own on the loopback address."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from privtune import data
from privtune.data import adult, amazon, celeba, cifar10, cifar10c
from privtune.data.files.download import Remote, download
from privtune.errors import MissingData
from test_adult import PLAIN

CONTENT = PLAIN.encode() * 1000
BODIES = {
    "/wrong": CONTENT[::-1],
    "/page": b"\n<!DOCTYPE html><p>Sign in",
    "/quota": b"<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title>",
    "/scan": b"<!DOCTYPE html><html><head><title>Google Drive - Virus scan warning</title>",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = BODIES.get(self.path, CONTENT)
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
    [
        ("/cut", "cut short"),
        ("/wrong", "wrong checksum"),
        ("/page", "web page"),
        ("/gone", "status 404"),
        ("/quota", "quota is used up"),
        ("/scan", "needs a browser"),
    ],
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


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def drive(remote, monkeypatch):
    """Points CelebA's downloads at our server, with an MD5 as the official ones have."""
    monkeypatch.delenv(celeba.ACCEPT, raising=False)

    def serve(path):
        checksum = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
        monkeypatch.setattr(celeba, "REMOTES", [Remote(r.name, remote(path).url, checksum) for r in celeba.REMOTES])

    return serve


@pytest.mark.parametrize(
    ("keyboard", "screen", "typed"),
    [
        (Terminal, Terminal, "no\n"),
        (Terminal, Terminal, ""),
        (io.StringIO, Terminal, "yes\n"),
        (Terminal, io.StringIO, "yes\n"),
    ],
    ids=["declined", "end of input", "piped", "notebook"],
)
def test_celeba_is_not_downloaded_until_its_terms_are_accepted(drive, tmp_path, monkeypatch, keyboard, screen, typed):
    drive("/good")
    monkeypatch.setattr("sys.stdin", keyboard(typed))
    monkeypatch.setattr("sys.stderr", screen())
    with pytest.raises(MissingData, match=f"{celeba.ACCEPT}=1"):
        celeba.fetch(tmp_path)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr("sys.stdin", Terminal(" Yes\n"))
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    celeba.fetch(tmp_path)
    assert celeba.TERMS in shown.getvalue() and celeba.find(tmp_path)


def test_celeba_checks_each_md5_and_fetches_only_what_is_missing(drive, tmp_path, monkeypatch):
    monkeypatch.setenv(celeba.ACCEPT, "1")
    drive("/wrong")
    with pytest.raises(MissingData, match="wrong checksum"):
        celeba.fetch(tmp_path)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "img_align_celeba").mkdir()
    (tmp_path / "img_align_celeba" / "000001.jpg").touch()
    drive("/good")
    celeba.fetch(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["img_align_celeba", "list_attr_celeba.txt"]
