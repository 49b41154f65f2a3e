"""The provider's view of a data holder on another machine."""

import copy
import json
import ssl
import threading
import time
from collections import Counter
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Self
from urllib.parse import urlsplit

from torch import Tensor

from privtune.errors import BudgetExhausted, HolderUnreachable, InputError
from privtune.feedback.keys import KeyParameters
from privtune.feedback.messages import OTHER_MODEL, Request, check_format, checked, digest, fingerprint, scores_for
from privtune.feedback.search import Search
from privtune.feedback.service import bearer, is_loopback, too_large

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 600  # after which the request is sent again, and waits for the first one's answer


class RemoteHolder:
    """The holder that `pt.serve` put at `url`, for `pt.tune`.

    A request's id is a hash of its candidates, and how often this object has had them answered. So a provider that
    starts again repeats its ids, and gets the answers that it has paid for.

    patience: for how many seconds to keep trying a holder that has stopped answering.
    certificate: a PEM file to trust, in place of the public authorities.
    """

    def __init__(
        self, url: str, keys: KeyParameters, *, token: str, patience: float = 60, certificate: Any = None
    ) -> None:
        self.url, self.keys, self.patience = url.rstrip("/"), keys, patience
        self._connection, self._path = _connection(self.url, certificate)
        self._headers, self._lock = {"Authorization": bearer(token)}, threading.RLock()
        self._model, self._dtype = fingerprint(keys), keys.parameters()[0].dtype
        self._answered: Counter[str] = Counter()
        status = self._status(patience=0)
        self.budget, self.epsilon, self.delta = status["budget"], status["epsilon"], status["delta"]
        self.rows, self.centred, self._max_bytes = status["rows"], status["centred"], status["max_bytes"]

    @property
    def spent(self) -> int:
        return self._status(self.patience)["spent"]

    @property
    def remaining(self) -> int | None:
        return self._status(self.patience)["remaining"]

    @property
    def epsilon_spent(self) -> float:
        return float(self._status(self.patience)["epsilon_spent"])

    def remaining_for(self, search: Search) -> int | None:
        """`remaining` as it was when the holder was first asked this search's next batch, if it has been."""
        status = self._status(self.patience)
        if (earlier := status["remaining"]) is None:
            return None

        @cache
        def next_id(limit: int) -> str | None:
            batch = copy.deepcopy(search).ask(limit)
            return self._request(batch).id if len(batch) else None

        whole_batch = len(copy.deepcopy(search).ask())
        for answered, queries in reversed(status["requests"]):
            earlier += queries
            # A run's last batch may have been cut short, to fit the budget or a limit of the provider's own.
            if answered in (next_id(min(limit, whole_batch)) for limit in (earlier, queries)):
                return earlier
        return status["remaining"]

    def __call__(self, candidates: Any) -> Tensor:
        with self._lock:
            request = self._request(candidates)
            if len(body := request.encode()) > self._max_bytes:
                raise too_large(self._max_bytes)
            scores = scores_for(request, self._send("POST", body, self.patience), self.url)
            self._answered[str(request.id).partition("-")[0]] += 1
        return scores

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, candidates: Any) -> Request:
        candidates = checked(candidates, self.keys, self._dtype)
        content = digest(self._model, candidates)
        return Request(candidates, f"{content}-{self._answered[content]}", self._model)

    def _status(self, patience: float) -> dict[str, Any]:
        try:
            status = json.loads(self._send("GET", None, patience))
            version, model = status["format"], status["model"]
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeError):
            raise HolderUnreachable(f"What answers at {self.url} is not a data holder. Check the address.") from None
        check_format(version, self.url)
        if model != self._model:
            raise InputError(OTHER_MODEL)
        return status

    def _send(self, method: str, body: bytes | None, patience: float) -> bytes:
        deadline = None
        while True:
            try:
                status, content = self._exchange(method, body)
            except (OSError, HTTPException) as error:
                cause = str(error) or type(error).__name__
            else:
                if status == 200:
                    return content
                if status < 500:
                    raise self._refusal(status, content)
                cause = f"HTTP status {status}"
            if deadline is None:  # the first failure may only be an idle connection that the holder has closed
                deadline = time.monotonic() + patience
            elif time.monotonic() < deadline:
                time.sleep(0.2)
            else:
                raise HolderUnreachable(
                    f"No holder answers at {self.url}: {cause}. Check the address and that the holder is serving, "
                    "then run this again. What was answered is not charged twice."
                )

    def _exchange(self, method: str, body: bytes | None) -> tuple[int, bytes]:
        with self._lock:
            try:
                if self._connection.sock is None:
                    self._connection.connect()
                    self._connection.sock.settimeout(_ANSWER_SECONDS)  # type: ignore[attr-defined]
                self._connection.request(method, self._path, body, self._headers)
                response = self._connection.getresponse()
                return response.status, response.read()
            except BaseException:  # after Ctrl+C too, or the next request would read this one's reply
                self._connection.close()
                raise

    def _refusal(self, status: int, content: bytes) -> Exception:
        try:
            refusal = json.loads(content)
            return {"BudgetExhausted": BudgetExhausted, "InputError": InputError}[refusal["error"]](refusal["message"])
        except (KeyError, TypeError, ValueError):
            return HolderUnreachable(f"{self.url} gave HTTP status {status}. Check the address.")


def _connection(url: str, certificate: Any) -> tuple[HTTPConnection, str]:
    """A connection, not yet opened, and the holder's path on it."""
    try:
        address = urlsplit(url)
        host, path = address.hostname or "", f"{address.path}/holder"
        if address.scheme == "http" and is_loopback(host):
            return HTTPConnection(host, address.port, _CONNECT_SECONDS), path
        if address.scheme == "https" and host:
            context = ssl.create_default_context(cafile=certificate)
            return HTTPSConnection(host, address.port, timeout=_CONNECT_SECONDS, context=context), path
    except OSError as error:
        raise InputError(f"Cannot load {certificate}: {error}. Give the holder's certificate as PEM.") from None
    except (HTTPException, ValueError) as error:
        raise InputError(f"'{url}' is not an address: {error}. Give the holder's server.url.") from None
    raise InputError(f"'{url}' must start with https://, or with http:// for a holder on this machine.")
