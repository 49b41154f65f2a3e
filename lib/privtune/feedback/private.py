"""Private scores: bound what one row can do to an answer, then add noise to match.

A unit is what one row can move: itself, or under batch statistics its batch. Nothing here raises, branches or rounds
in a way that lets one unit's data change another's part of the answer.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from privtune.checks import positive
from privtune.errors import InputError
from privtune.feedback import noise
from privtune.feedback.batch_statistics import use_batch_statistics
from privtune.feedback.keys import KeyParameters
from privtune.feedback.metrics import hits, log_probabilities
from privtune.inputs import call, main_output, mapped, on_device
from privtune.models import seeded
from privtune.rows import Rows, batches

RowValues = Callable[[Tensor, Tensor], Tensor]  # outputs [candidates, rows, ...] and labels to [candidates, rows]
_GRID = 2**20  # steps to a unit's bound. Whole numbers add up exactly, and take OpenDP's exact sampler.
_LOG_LOSS_BOUNDS = (-5.0, 0.0)
_PROBE_ROWS = 8


class PrivateScores:
    """Answers whose queries each cost `rho_per_query`, so that `budget` of them fit in (`epsilon`, `delta`)."""

    def __init__(
        self,
        keys: KeyParameters,
        rows: Rows,
        metrics: Iterable[Any],
        batch_stats: int | None,
        device: torch.device,
        *,
        probabilities: bool,
        budget: int | None,
        epsilon: float,
        delta: float,
        bounds: tuple[float, float] | None,
        clip: float | None,
    ) -> None:
        if not budget:
            raise InputError("epsilon is shared out over the queries, so it needs a budget of at least 1.")
        if rows.numbered_from_data:
            raise InputError(
                "Under epsilon the classes cannot be read from the labels, since one row's label could renumber "
                "the rest. Pass pandas.Categorical(y, categories=[...]) in the model's order, or class numbers."
            )
        if delta * len(rows) >= 1:
            warnings.warn(f"delta={delta} allows whole rows to be exposed. Keep it well under 1 / rows.", stacklevel=3)
        self._keys, self._rows, self._batch_stats, self._device = keys, rows, batch_stats, device
        self._labels, self._units = rows.y.to(device), batches(len(rows), batch_stats or 1)
        self._sizes = torch.tensor([unit.stop - unit.start for unit in self._units])
        self._clip = None if clip is None else positive("clip", clip)
        self._metrics = [_row_metric(metric, bounds, probabilities) for metric in metrics]
        self._low, self._high = torch.tensor([limits for _, limits in self._metrics], dtype=torch.double).T
        self.rho = noise.rho_of(epsilon, delta)
        self.rho_per_query = (1 - 1e-9) * self.rho / budget  # so that rounding never costs the last query
        probe = self._probe()
        for metric in metrics:
            _check_metric(metric, probe, self._labels)

    def __call__(self, candidates: Tensor, outputs: Iterator[Tensor]) -> Tensor:
        """Noisy scores [n, metrics], from the `outputs` of `candidates`."""
        totals, sensitivity = self.totals(candidates, outputs)
        drawn = noise.noisy(totals.flatten().tolist(), sensitivity, len(candidates) * self.rho_per_query)
        means = torch.tensor(drawn, dtype=torch.double).view_as(totals) / (_GRID * len(self._rows))
        return self._low + means * (self._high - self._low) if self._clip is None else means * self._clip

    def totals(self, candidates: Tensor, outputs: Iterator[Tensor]) -> tuple[Tensor, float]:
        """Whole numbers [n, metrics], and the longest that replacing a row could make their change."""
        try:
            values = torch.cat([self._values(group, self._labels) for group in outputs])
        except Exception:  # some row may be the cause, so neither the error nor its cost to other rows may show
            values = torch.stack([self._unit_by_unit(theta) for theta in candidates])
        if self._clip is None:
            steps = ((values - self._low) / (self._high - self._low) * _GRID).round().long()
            return steps.sum(dim=1), _GRID * int(self._sizes.max()) * math.sqrt(values[:, 0].numel()) + 1
        sums = values.new_zeros(len(values), len(self._units), len(self._metrics))
        sums.index_add_(1, torch.repeat_interleave(self._sizes), values)
        centred = sums - sums.mean(dim=0)
        clipped = centred / centred.norm(dim=(0, 2), keepdim=True).clamp(min=self._clip)
        # Cutting towards zero never lengthens a unit's vector. Its replacement may point the opposite way.
        return (clipped * _GRID).long().sum(dim=1), 2.0 * _GRID + 1

    def _values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Values [candidates, rows, metrics] within their bounds. NaN, in an output or a value, is the worst."""
        values = torch.stack([metric(outputs, labels).cpu().double() for metric, _ in self._metrics], dim=-1)
        broken = outputs.isnan().reshape(*outputs.shape[:2], -1).any(dim=-1, keepdim=True).cpu() | values.isnan()
        return torch.where(broken, self._low, values.clamp(self._low, self._high))

    def _unit_by_unit(self, theta: Tensor) -> Tensor:
        model, values = self._model(theta), self._low.repeat(len(self._rows), 1)
        for unit in self._units:
            with suppress(Exception):
                values[unit] = self._values(self._run(model, self._rows.inputs(unit))[None], self._labels[unit])[0]
        return values

    def _model(self, theta: Tensor) -> nn.Module:
        model = self._keys.apply(theta).to(self._device)
        return use_batch_statistics(model) if self._batch_stats else model

    @torch.no_grad()
    def _run(self, model: nn.Module, inputs: Any) -> Tensor:
        return main_output(call(model, on_device(inputs, self._device, copy=True))).clone()

    def _probe(self) -> Tensor:
        """Outputs for a few rows, from a model that is checked to keep units apart."""
        start = self._keys.vector().cpu()
        with seeded(0):  # away from the start, where a gate at zero could hide the mixing
            model = self._model(start + 0.1 * torch.randn_like(start) * (start.abs() + start.abs().mean() + 0.1))
        inputs = mapped(lambda x: x.nan_to_num(0, 0, 0), self._rows.inputs(slice(_PROBE_ROWS)))

        def run(change: Callable[[Tensor], Tensor]) -> Tensor:
            with seeded(0):
                return self._run(model, mapped(change, inputs))

        expected, pairs = run(torch.clone), []
        for row in (0, len(expected) - 1):
            for fill in (_copies, _poison):
                with suppress(Exception):  # a model may refuse such rows
                    found = run(lambda x, row=row, fill=fill: fill(x, row))  # type: ignore[misc]
                    pairs += [] if self._batch_stats else [(found[row], expected[row])]
        pairs.append((run(torch.clone), expected))  # what one pass leaves in the model must not reach the next
        if not all(torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True) for one, other in pairs):
            raise InputError(
                "In eval mode this model's output for a row depends on other rows, so no noise could hide one row. "
                "Use a model that treats rows apart. If it mixes them by batch normalisation, pass batch_stats=."
            )
        return expected


def _copies(x: Tensor, row: int) -> Tensor:
    return x[row].expand_as(x)


def _poison(x: Tensor, row: int) -> Tensor:
    """`x` with every other row NaN, which spreads through any arithmetic, even at a weight of zero."""
    poisoned = torch.full_like(x, math.nan if x.is_floating_point() else 0)
    poisoned[row] = x[row]
    return poisoned


def _row_metric(metric: Any, bounds: Any, probabilities: bool) -> tuple[RowValues, tuple[float, float]]:
    if callable(metric):
        return partial(_row_by_row, metric), _checked_bounds(bounds)
    if metric == "neg_log_loss":
        limits = _checked_bounds(_LOG_LOSS_BOUNDS if bounds is None else bounds)
        return partial(_log_likelihood, probabilities), limits
    if metric == "neg_mean_squared_error":
        return _neg_squared_error, _checked_bounds(bounds)
    if k := _top(metric):
        return lambda outputs, labels: hits(_by_class(outputs), labels.flatten(), k, probabilities), (0.0, 1.0)
    raise InputError(
        f"{metric!r} is not a mean of one value a row, so epsilon cannot bound it. Use 'accuracy', 'top5' (any k), "
        "'neg_log_loss', 'neg_mean_squared_error', or a function that gives one value a row, with bounds=."
    )


def _top(metric: Any) -> int | None:
    match = re.fullmatch(r"accuracy|top[-_]?([1-9]\d*)", str(metric))
    return int(match[1] or 1) if match else None


def _checked_bounds(bounds: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, bounds)
        if -1e30 < low < high < 1e30:
            return low, high
    raise InputError(f"Under epsilon this metric needs bounds=(low, high) to clip each row's value to, not {bounds!r}.")


def _by_class(outputs: Tensor) -> Tensor:
    return outputs.reshape(*outputs.shape[:2], -1)


def _log_likelihood(probabilities: bool, outputs: Tensor, labels: Tensor) -> Tensor:
    each = log_probabilities(_by_class(outputs), probabilities)
    is_label = labels.reshape(-1, 1) == torch.arange(each.shape[-1], device=labels.device)
    return each.masked_fill(~is_label, -math.inf).amax(dim=-1)


def _neg_squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return -(_by_class(outputs).double() - labels.reshape(len(labels), -1)).square().mean(dim=-1)


def _row_by_row(function: Callable[..., Any], outputs: Tensor, labels: Tensor) -> Tensor:
    """A function that sees one row at a time cannot mix them, whatever it does."""

    def value(output: Tensor, label: Tensor) -> float:
        try:
            return float(function(output, label.clone()))
        except Exception:
            return math.nan

    each = labels.split(1)
    return torch.tensor([list(map(value, rows.clone().split(1), each)) for rows in outputs], dtype=torch.double)


def _check_metric(metric: Any, probe: Tensor, labels: Tensor) -> None:
    """Tell the holder now of mistakes that would later count, in silence, as wrong rows."""
    width, first = probe[0].numel(), labels[: len(probe)]
    if callable(metric):
        together = torch.as_tensor(metric(probe.clone(), first.clone())).cpu().double().flatten()
        alone = _row_by_row(metric, probe[None], first)[0]
        if together.shape != alone.shape or not torch.allclose(together, alone, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise InputError(
                "Under epsilon a metric function must return one value a row, which depends on that row alone. "
                "Leave out the mean."
            )
    elif metric == "neg_mean_squared_error":
        if labels[0].numel() != width:
            raise InputError(f"A row has {width} output(s) and {labels[0].numel()} label(s). Give as many of each.")
    elif probe.ndim > 2 or labels.numel() != len(labels) or (_top(metric) or 1) > width:
        raise InputError(f"{metric} needs one class index a row, and one output a class (at least k for top-k).")
    elif not torch.isin(labels.double(), torch.arange(max(width, 2), device=labels.device)).all():
        warnings.warn(
            "Some labels are not classes of the model, numbered from 0. Those rows count as wrong.", stacklevel=4
        )
