"""The data holder: it keeps the data, and answers candidates with rounded scores until its budget is spent."""

import logging
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from privtune.checks import positive, whole
from privtune.devices import default_memory, resolve_device
from privtune.errors import BudgetExhausted, InputError
from privtune.feedback import messages
from privtune.feedback.batch_statistics import write_statistics
from privtune.feedback.evaluation import Evaluator
from privtune.feedback.keys import KeyParameters
from privtune.feedback.ledger import Entry, Ledger, bits_per_score, locked
from privtune.feedback.metrics import build_metric
from privtune.feedback.noise import epsilon_of
from privtune.feedback.private import PrivateScores
from privtune.feedback.verdict import Verdict, judge, split
from privtune.files import write_atomically
from privtune.models import predict
from privtune.rows import Rows


class DataHolder:
    """Scores candidate key parameters on `x` and `y`, or on a Dataset of (input, label) pairs.

    metric: a name from docs/api.md, a function of outputs and labels, or a list of these. Higher is better.
    budget: how many candidates it will score in all; None for no limit.
    digits: the significant figures of a score; None for exact scores.
    batch_stats: normalise by the statistics of each batch of this many rows, not by the running ones.
    device: where to compute; by default, where the model is.
    memory: about the most bytes to spend on activations and outputs; by default 2 GiB, or half a GPU's.
    epsilon, delta: add noise, so that all `budget` answers together are differentially private.
    bounds: under epsilon, the (low, high) to which a row's value is clipped. Accuracy and top-k need none.
    clip: under epsilon, centre each row's values over a call's candidates, and clip them to this length; under
        `batch_stats`, each batch's sums. That needs less noise, but scores then compare only within a call.
    aside: the share of the rows to keep from every query, for `verdict`.
    """

    def __init__(
        self,
        keys: KeyParameters,
        x: Any,
        y: Any = None,
        *,
        metric: Any = "accuracy",
        budget: int | None = None,
        digits: int | None = 3,
        groups: Any = None,
        batch_stats: int | None = None,
        device: str | torch.device | None = None,
        memory: int | None = None,
        epsilon: float | None = None,
        delta: float = 1e-5,
        bounds: tuple[float, float] | None = None,
        clip: float | None = None,
        aside: float | None = None,
    ) -> None:
        self.keys, self.spent, self._ledger, self._lock = keys, 0, Ledger(), threading.RLock()
        self.budget = None if budget is None else whole("budget", budget, 0)
        self._digits = None if digits is None else whole("digits", digits)
        self.batch_stats = None if batch_stats is None else whole("batch_stats", batch_stats, 2)
        self._epsilon, self._delta = None if epsilon is None else positive("epsilon", epsilon), positive("delta", delta)
        if delta >= 1:
            raise InputError(f"delta is a probability, so it cannot be {delta}. Keep it well under 1 / rows.")
        if epsilon is None and (bounds is not None or clip is not None):
            raise InputError("bounds= and clip= shape private scores. Pass epsilon= too, or leave them out.")
        self.centred = clip is not None
        first = keys.parameters()[0]
        self.device, self._dtype = first.device if device is None else resolve_device(device), first.dtype
        self._rows, self._aside = Rows(x, y, model=keys.model, hold=True), None
        groups = None if groups is None else self._rows.column(groups, "group values")
        if aside is not None:
            scored, kept = split(len(self._rows), aside)
            self._aside = self._rows.subset(kept), None if groups is None else groups[kept]
            self._rows, groups = self._rows.subset(scored), None if groups is None else groups[scored]
        self.rows = len(self._rows)
        self._several = isinstance(metric, list | tuple)
        self._named = metrics = list(metric) if self._several else [metric]
        if not metrics:
            raise InputError("The list of metrics is empty. Name at least one, such as 'accuracy'.")
        memory = default_memory(self.device) if memory is None else whole("memory", memory)
        # Privacy must not rest on a probe's word that batches which share a pass stay apart.
        join = self.device.type == "cuda" and epsilon is None
        self._evaluator = Evaluator(keys, self._rows, self.device, self.batch_stats, memory, join)
        self._private = None
        if self._epsilon is None:
            labels, groups = self._rows.y.to(self.device), None if groups is None else groups.to(self.device)
            self._metrics = [build_metric(each, labels, groups, self._evaluator.probabilities) for each in metrics]
        else:
            self._private = PrivateScores(
                keys,
                self._rows,
                metrics,
                self.batch_stats,
                self.device,
                probabilities=self._evaluator.probabilities,
                budget=self.budget,
                epsilon=self._epsilon,
                delta=self._delta,
                bounds=bounds,
                clip=clip,
            )
        kinds = [None if self._private else each for each in metrics]  # a noisy score can be any number
        self._bits_per_query = sum(bits_per_score(kind, self.rows, self._digits) for kind in kinds)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def digits(self) -> int | None:
        """Fixed for the holder's life, because `bits` depends on it."""
        return self._digits

    @property
    def epsilon(self) -> float | None:
        return self._epsilon

    @property
    def delta(self) -> float:
        return self._delta

    @property
    def bits(self) -> float:
        """The most that all answers so far could have told a provider who knew only the number of rows."""
        return self._entered().bits

    @property
    def epsilon_spent(self) -> float:
        """The epsilon, at this holder's delta, of all answers so far. It is infinite if any had no noise."""
        return epsilon_of(self._entered().rho, self._delta)

    @property
    def remaining(self) -> int | None:
        left = None if self.budget is None else self.budget - self.spent
        if self._private:  # a ledger may hold answers that cost more than this holder's do
            affordable = int(max(self._private.rho - self._entered().rho, 0) / self._private.rho_per_query)
            left = affordable if left is None else min(left, affordable)
        return None if left is None else max(left, 0)

    @property
    def log(self) -> pd.DataFrame:
        """The ledger's entries. Those of requests with an id have their scores, or the error that they got."""
        entries = [vars(entry) for entry in self._entered().entries.values()]
        return pd.DataFrame(entries, columns=["time", "request", "queries", "bits", "rho", "scores", "error"])

    @cached_property
    def fingerprint(self) -> str:
        return messages.fingerprint(self.keys)

    def __call__(self, candidates: Any) -> Tensor:
        """Scores [n], or [n, metrics] for a list of metrics, of `candidates` [n, d]. A refused call costs nothing."""
        with self._lock:
            candidates = self._admitted(candidates)
            scores = self._scores(candidates)
            self.spent += len(candidates)
        return scores

    def _admitted(self, candidates: Any) -> Tensor:
        """The checked candidates, if they may be answered. No refusal here depends on the data."""
        candidates = messages.checked(candidates, self.keys, self._dtype)
        if self.centred and len(candidates) < 2:
            raise InputError("With clip=, scores compare the candidates of one call. Ask at least two together.")
        if (remaining := self.remaining) is None or len(candidates) <= remaining:
            return candidates
        if self._private and self._ledger.rho == math.inf:
            raise BudgetExhausted(
                "The ledger holds answers without noise, so no epsilon covers all answers on this data. To make "
                "the further ones private among themselves, start a new ledger."
            )
        budget = f"{self.budget} at epsilon {self._epsilon:g}" if self._private else self.budget
        raise BudgetExhausted(
            f"{len(candidates)} queries were asked, but {remaining} of the budget of {budget} remain. "
            "Ask fewer, or agree a larger budget."
        )

    def _scores(self, candidates: Tensor) -> Tensor:
        if self._private:
            flat = self._private(candidates, self._evaluator.outputs(candidates)).flatten().tolist()
        else:
            flat = self._exact(candidates)
        if self._digits is not None:
            flat = [float(f"{score:.{self._digits}g}") for score in flat]
        answer = torch.from_numpy(np.array(flat))
        return answer.view(len(candidates), -1) if self._several else answer

    def _exact(self, candidates: Tensor) -> list[float]:
        scores: list[tuple[float, ...]] = []
        for outputs in self._evaluator.outputs(candidates):
            # argmax would turn a NaN into an ordinary answer. The sum is the quick way to rule one out.
            if math.isnan(outputs.sum()) and outputs.isnan().any():
                raise InputError("The model's outputs hold NaN. Check the inputs for missing values, or lower sigma.")
            scores += zip(*(metric(outputs) for metric in self._metrics), strict=True)
        flat = [score for row in scores for score in row]
        if not all(map(math.isfinite, flat)):
            raise InputError("The metric gave a NaN or infinite score. Make it return a finite number for any outputs.")
        return flat

    def answer(self, request: str | Path, ledger: str | Path | None = None, reply: str | Path | None = None) -> Tensor:
        """The scores of the candidates in the file that `pt.write_request` wrote, or in any safetensors file.

        With a `ledger` file, what it records counts against the budget, and these queries are added to it before
        their scores are returned, or written to `reply` for `pt.read_reply`.
        """
        try:
            asked = messages.Request.decode(Path(request).read_bytes(), str(request))
        except OSError:
            raise messages.not_candidates(request) from None
        if reply is not None and asked.id is None:
            raise InputError(f"{request} has no id for a reply to name. Write it with pt.write_request.")
        scores = self.respond(asked, ledger)
        if reply is not None:
            write_atomically(Path(reply), messages.reply_to(asked, scores))
        return scores

    def respond(self, request: messages.Request, ledger: str | Path | None) -> Tensor:
        """The scores for `request`. One whose id is in the ledger gets the answer that it had, at no cost."""
        if request.id is not None and request.model != self.fingerprint:
            raise InputError(messages.OTHER_MODEL)
        with self.account(ledger):
            if request.id is None:
                scores = self(request.candidates)
                self._write(ledger)
                return scores
            digest = messages.digest(self.fingerprint, request.candidates)
            entry = self._ledger.requests.get(request.id) or self._charge(request, digest)
            if entry.digest != digest:
                raise InputError(f"The id {request.id} was used for other candidates. Give each request its own.")
            self._write(ledger)  # for a retry too, since the first write may have failed
        if entry.error is not None:
            raise InputError(entry.error)
        return torch.tensor(entry.scores, dtype=torch.double)

    def _charge(self, request: messages.Request, digest: str) -> Entry:
        candidates, ledger = self._admitted(request.candidates), self._entered()
        try:
            outcome: dict[str, Any] = {"scores": self._scores(candidates).tolist()}
        except Exception as error:  # without noise an error can tell of the data, so it is an answer and is paid for
            logging.getLogger("privtune").warning("Request %s failed, and was charged: %r", request.id, error)
            outcome = {"error": str(error) if isinstance(error, InputError) else "The holder's model or metric failed."}
        ledger.add(entry := self._entry(len(candidates), request=request.id, digest=digest, **outcome))
        self.spent = ledger.queries
        return entry

    def status(self) -> dict[str, Any]:
        """What a provider may know without paying, as JSON values. Of the data it has only the size."""
        with self._lock:
            public = ("rows", "budget", "spent", "remaining", "epsilon", "delta", "centred")
            return {name: getattr(self, name) for name in public} | {
                "model": self.fingerprint,
                "epsilon_spent": str(self.epsilon_spent),  # JSON has no infinity
                "requests": [[name, entry.queries] for name, entry in self._ledger.requests.items()],
            }

    @contextmanager
    def account(self, ledger: str | Path | None) -> Iterator[None]:
        """Keep this holder and the file `ledger` from other threads and processes, with the file's entries loaded."""
        with self._lock, nullcontext() if ledger is None else locked(Path(ledger)):
            if ledger is not None and Path(ledger).exists():
                self.load(ledger)
            elif ledger is not None:
                warnings.warn(
                    f"Starting a new ledger at {Path(ledger).resolve()}. If this data has answered before, stop and "
                    "give that ledger's path: a new one is a fresh budget.",
                    stacklevel=3,
                )
            yield

    def save(self, path: str | Path) -> None:
        """Add what this holder has answered to the ledger at `path`, which holds nothing else of the data."""
        with self._lock, locked(Path(path)):
            if Path(path).exists():
                self.load(path)
            self._write(path)

    def load(self, path: str | Path) -> None:
        """Count the queries in a saved ledger as spent, besides this holder's own. `spent` never falls."""
        with self._lock:
            self._entered().merge(Path(path))
            self.spent = self._ledger.queries

    def _write(self, path: str | Path | None) -> None:
        if path is not None:
            self._entered().write(Path(path))

    def _entered(self) -> Ledger:
        """The ledger, with an entry for the plain calls since it was last looked at."""
        with self._lock:
            if (new := self.spent - self._ledger.queries) > 0:
                self._ledger.add(self._entry(new))
        return self._ledger

    def _entry(self, queries: int, **answer: Any) -> Entry:
        rho = queries * self._private.rho_per_query if self._private else None
        bits = queries * self._bits_per_query
        return Entry(queries, bits, rho, datetime.now(UTC).isoformat(timespec="seconds"), **answer)

    def finalize(self, theta: Any) -> nn.Module:
        """The model to deploy. Under `batch_stats` it carries this data's statistics, so it stays with the holder."""
        self._evaluator.check_model()
        model = self.keys.apply(theta)
        if self.batch_stats is not None:
            write_statistics(model, self._rows, self.batch_stats, self.device)
        return model

    def verdict(self, theta: Any, weights: Sequence[float] | None = None, *, secret: bool = False) -> Verdict:
        """Whether `finalize(theta)` beats the untuned model on the rows kept aside. It is for the holder alone.

        `weights` combine several metrics. A verdict has no noise, so a private holder gives one only with
        `secret=True`: the promise that the provider will learn neither it nor which model is deployed.
        """
        if self._aside is None:
            raise InputError("A verdict needs rows that no query saw. Build the holder with aside=, such as 0.2.")
        if self._private and not secret:
            raise InputError(
                "A verdict has no noise, so epsilon does not cover it, and even the choice to deploy tells of the "
                "rows. If the provider will learn neither, pass secret=True."
            )
        weights = [1.0] if weights is None else weights
        if len(weights) != len(self._named):
            raise InputError(f"This holder has {len(self._named)} metric(s). Pass weights= with one for each.")
        (rows, groups), models = self._aside, (self.finalize(each) for each in (self.keys.vector(), theta))
        outputs = torch.stack([predict(model.to(self.device), rows) for model in models])
        if outputs.isnan().any():
            raise InputError("The model's outputs hold NaN on the rows kept aside. Check them for missing values.")
        metrics = [_mean_of(each) if self._private and callable(each) else each for each in self._named]
        return judge(outputs, rows.y, groups, list(zip(metrics, weights, strict=True)), self._evaluator.probabilities)


def _mean_of(per_row: Any) -> Any:
    return lambda outputs, labels: torch.as_tensor(per_row(outputs, labels)).double().mean()
