"""The data holder: it keeps the data, and answers candidates with rounded scores until its budget is spent."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from privtune.checks import whole
from privtune.devices import default_memory, resolve_device
from privtune.errors import BudgetExhausted, InputError
from privtune.feedback.batch_statistics import write_statistics
from privtune.feedback.evaluation import Evaluator
from privtune.feedback.keys import KeyParameters
from privtune.feedback.ledger import Ledger, bits_per_score, locked
from privtune.feedback.metrics import build_metric
from privtune.rows import Rows


class DataHolder:
    """Scores candidate key parameters on `x` and `y`, or on a Dataset of (input, label) pairs.

    metric: "accuracy", "top5" (any k), "demographic_parity" (with `groups`), a function of outputs and
        labels, or a list of these. Higher is better.
    budget: how many candidates it will score in all; None for no limit.
    digits: the significant figures of a score; None for exact scores.
    batch_stats: normalise by the statistics of each batch of this many rows, not by the running ones.
    device: where to compute; by default, where the model is.
    memory: about the most bytes to spend on activations and outputs; by default 2 GiB, or half a GPU's.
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
    ) -> None:
        self.keys, self.spent, self._ledger = keys, 0, Ledger()
        self.budget = None if budget is None else whole("budget", budget, 0)
        self._digits = None if digits is None else whole("digits", digits)
        self.batch_stats = None if batch_stats is None else whole("batch_stats", batch_stats, 2)
        first = keys.parameters()[0]
        self.device, self._dtype = first.device if device is None else resolve_device(device), first.dtype
        self._rows = Rows(x, y, dtype=self._dtype)
        labels = self._rows.y.to(self.device)
        groups = None if groups is None else self._rows.column(groups, "group values").to(self.device)
        self._several = isinstance(metric, list | tuple)
        metrics = metric if self._several else [metric]
        self._metrics = [build_metric(each, labels, groups) for each in metrics]
        self._bits_per_query = sum(bits_per_score(each, len(self._rows), self._digits) for each in metrics)
        if not self._metrics:
            raise InputError("The list of metrics is empty. Name at least one, such as 'accuracy'.")
        memory = default_memory(self.device) if memory is None else whole("memory", memory)
        self._evaluator = Evaluator(keys, self._rows, self.device, self.batch_stats, memory)

    @property
    def digits(self) -> int | None:
        """Fixed for the holder's life, because `bits` depends on it."""
        return self._digits

    @property
    def bits(self) -> float:
        """The most that all answers so far could have told a provider who knew only the number of rows."""
        return self._ledger.bits + (self.spent - self._ledger.queries) * self._bits_per_query

    @property
    def remaining(self) -> int | None:
        return None if self.budget is None else max(self.budget - self.spent, 0)

    def __call__(self, candidates: Any) -> Tensor:
        """Scores [n], or [n, metrics] for a list of metrics, of `candidates` [n, d]. A refused call costs nothing."""
        candidates = self._checked(candidates)
        if self.budget is not None and self.spent + len(candidates) > self.budget:
            raise BudgetExhausted(
                f"{len(candidates)} queries were asked, but {self.remaining} of the budget of {self.budget} "
                "remain. Ask fewer, or agree a larger budget."
            )
        scores: list[tuple[float, ...]] = []
        for outputs in self._evaluator.outputs(candidates):
            # argmax would turn a NaN into an ordinary answer. The sum is the quick way to rule one out.
            if math.isnan(outputs.sum()) and outputs.isnan().any():
                raise InputError("The model's outputs hold NaN. Check the inputs for missing values, or lower sigma.")
            scores += zip(*(metric(outputs) for metric in self._metrics), strict=True)
        flat = [score for row in scores for score in row]
        if not all(map(math.isfinite, flat)):
            raise InputError("The metric gave a NaN or infinite score. Make it return a finite number for any outputs.")
        if self._digits is not None:
            flat = [float(f"{score:.{self._digits}g}") for score in flat]
        self.spent += len(candidates)
        answer = torch.from_numpy(np.array(flat))
        return answer.view(len(candidates), -1) if self._several else answer

    def answer(self, request: str | Path, ledger: str | Path | None = None) -> Tensor:
        """The scores of the tensor "candidates" in a safetensors file.

        With a `ledger` file, what it records counts against the budget, and these queries are added to it before
        their scores are returned.
        """
        try:
            candidates = load_file(request)["candidates"]
        except (SafetensorError, OSError, KeyError):
            raise InputError(
                f"{request} is not a safetensors file of candidates. Write it with "
                'safetensors.torch.save_file({"candidates": search.ask()}, path).'
            ) from None
        if ledger is None:
            return self(candidates)
        with locked(Path(ledger)):
            if Path(ledger).exists():
                self.load(ledger)
            scores = self(candidates)
            self.save(ledger)
        return scores

    def save(self, path: str | Path) -> None:
        """Add the queries spent to the ledger at `path`, which holds nothing of the data."""
        with locked(Path(path)):
            if Path(path).exists():
                self.load(path)
            self._enter()
            self._ledger.write(Path(path))

    def load(self, path: str | Path) -> None:
        """Count the queries in a saved ledger as spent, besides this holder's own. `spent` never falls."""
        self._enter()
        self._ledger.merge(Path(path))
        self.spent = self._ledger.queries

    def _enter(self) -> None:
        if (new := self.spent - self._ledger.queries) > 0:
            self._ledger.add(new, new * self._bits_per_query)

    def finalize(self, theta: Any) -> nn.Module:
        """The model to deploy. Under `batch_stats` it carries this data's statistics, so it stays with the holder."""
        model = self.keys.apply(theta)
        if self.batch_stats is not None:
            write_statistics(model, self._rows, self.batch_stats, self.device)
        return model

    def _checked(self, candidates: Any) -> Tensor:
        candidates = torch.as_tensor(candidates).detach().to("cpu", self._dtype)
        if candidates.ndim != 2 or candidates.shape[1] != self.keys.size or len(candidates) == 0:
            raise InputError(
                f"Candidates must have shape [n, {self.keys.size}] with n at least 1, not {list(candidates.shape)}. "
                "For a single one, pass theta[None]."
            )
        if not math.isfinite(candidates.sum()) and not candidates.isfinite().all():
            raise InputError("A candidate holds NaN or infinity. Lower the search's sigma or step.")
        return candidates
