"""The provider's view of a data holder on another machine."""

import copy
import json
import ssl
import time
from collections import Counter
from functools import cache
from typing import Any, Self
from urllib.parse import urlsplit

from torch import Tensor

from privtune.errors import BudgetExhausted, HolderUnreachable, InputError, extra
from privtune.feedback.keys import KeyParameters
from privtune.feedback.messages import OTHER_MODEL, Request, check_format, checked, digest, fingerprint, scores_for
from privtune.feedback.search import Search
from privtune.feedback.service import bearer, is_loopback, too_large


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
        self._httpx, address = extra("httpx", "service"), urlsplit(url)
        if not (address.scheme == "https" or (address.scheme == "http" and is_loopback(address.hostname or ""))):
            raise InputError(f"'{url}' must start with https://, or with http:// for a holder on this machine.")
        try:
            verify = address.scheme == "https" and (not certificate or ssl.create_default_context(cafile=certificate))
        except OSError as error:
            raise InputError(f"Cannot load {certificate}: {error}. Give the holder's certificate as PEM.") from None
        self.url, self.keys, self.patience = url.rstrip("/"), keys, patience
        self._model, self._dtype = fingerprint(keys), keys.parameters()[0].dtype
        self._answered: Counter[str] = Counter()
        self._client = self._httpx.Client(
            headers={"Authorization": bearer(token)},
            verify=verify,
            timeout=self._httpx.Timeout(600, connect=10),
            trust_env=address.scheme == "https",  # a proxy could read plain HTTP
        )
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
        request = self._request(candidates)
        if len(body := request.encode()) > self._max_bytes:
            raise too_large(self._max_bytes)
        scores = scores_for(request, self._send("POST", body, self.patience).content, self.url)
        self._answered[str(request.id).partition("-")[0]] += 1
        return scores

    def close(self) -> None:
        self._client.close()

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
            status = self._send("GET", None, patience).json()
            version, model = status["format"], status["model"]
        except (KeyError, TypeError, json.JSONDecodeError):
            raise HolderUnreachable(f"What answers at {self.url} is not a data holder. Check the address.") from None
        check_format(version, self.url)
        if model != self._model:
            raise InputError(OTHER_MODEL)
        return status

    def _send(self, method: str, body: bytes | None, patience: float) -> Any:
        deadline = None
        while True:
            try:
                response = self._client.request(method, f"{self.url}/holder", content=body)
                if response.is_success:
                    return response
                if response.status_code < 500:
                    raise self._refusal(response)
                cause = f"HTTP status {response.status_code}"
            except self._httpx.TransportError as error:
                cause = str(error) or type(error).__name__
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() >= deadline:
                raise HolderUnreachable(
                    f"No holder answers at {self.url}: {cause}. Check the address and that the holder is serving, "
                    "then run this again. What was answered is not charged twice."
                )
            time.sleep(0.2)

    def _refusal(self, response: Any) -> Exception:
        try:
            content = response.json()
            return {"BudgetExhausted": BudgetExhausted, "InputError": InputError}[content["error"]](content["message"])
        except (KeyError, TypeError, ValueError):
            return HolderUnreachable(f"{self.url} gave HTTP status {response.status_code}. Check the address.")
