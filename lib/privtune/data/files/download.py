"""Checksummed downloads, which leave either the right file or none."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch

from privtune.errors import MissingData


@dataclass(frozen=True)
class Remote:
    """A file to download: its name on disk, its address and its checksum: a SHA-256, or "md5:" and an MD5.

    The checksum is None only where the address pins a commit.
    """

    name: str
    url: str
    checksum: str | None


class _WebPage(Exception):
    """The server sent HTML where a data file was expected. The message is the cause, for the user."""


def offline() -> bool:
    return os.environ.get("PRIVTUNE_OFFLINE", "0") not in ("", "0")


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))


def download(remote: Remote, folder: Path, *, wanted: str) -> Path:
    """Fetch `remote` into `folder`. `wanted` names the files that would do, for the error message."""
    target = folder / remote.name
    if target.exists():
        return target
    if offline():
        cause = "PRIVTUNE_OFFLINE forbids downloads"
    else:
        pooch.get_logger().setLevel("WARNING")
        try:
            pooch.retrieve(remote.url, remote.checksum, remote.name, folder, downloader=_transfer)
            return target
        except _WebPage as page:
            cause = str(page)
        except OSError as error:  # which includes every error of `requests`
            cause = _describe(error)
        except ValueError:
            cause = "the download had the wrong checksum and was discarded, so try again"
    raise MissingData(
        f"Missing {wanted} in {folder}, and {cause}. You can get {remote.url} yourself and save it as "
        f"{target}, name another folder with --data or PRIVTUNE_DATA, or use the quick profile without "
        "--data, which needs no download."
    )


def _transfer(url: str, output_file: str, owner: Any) -> None:
    pooch.HTTPDownloader(progressbar=True, timeout=30, chunk_size=2**16)(url, output_file, owner)
    if is_web_page(Path(output_file)):
        with Path(output_file).open("rb") as file:
            raise _WebPage(_explain(file.read(2**20)))


def _explain(page: bytes) -> str:
    """Google Drive answers with a page of its own, often under status 200, when it will not send a file."""
    if b"quota exceeded" in page.lower() or b"too many users" in page.lower():
        return "the server sent a web page saying that the file's download quota is used up, so try again tomorrow"
    if b"virus scan warning" in page.lower():
        return "the server sent a web page that asks for a confirmation, which needs a browser"
    return "the server sent a web page instead of the file, so try again later"


def _describe(error: OSError) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"the server answered with status {response.status_code}"
    if type(error).__name__ == "ChunkedEncodingError":
        return "the transfer was cut short and was discarded, so try again"
    if error.strerror:
        return f"the download could not be saved ({error.strerror})"
    return "the server could not be reached"
