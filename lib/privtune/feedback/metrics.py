"""What a data holder can report. Each metric maps outputs [candidates, rows, ...] to scores; higher is better.

The names are scikit-learn's. `probabilities` says that the model gives those, and not logits.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from privtune.errors import InputError
from privtune.feedback.last_layer import QuickCount
from privtune.feedback.probabilities import as_logits

Metric = Callable[[Tensor], list[float]]


def build_metric(metric: Any, labels: Tensor, groups: Tensor | None, probabilities: bool = False) -> Metric:
    """The metric with this name, or around this function of one candidate's outputs and the labels."""
    if callable(metric):
        return lambda outputs: [_number(metric(each.contiguous(), labels)) for each in outputs]
    if metric == "neg_mean_squared_error":
        return _neg_mean_squared_error(labels)
    if metric == "demographic_parity":
        return _widest_gap(metric, [_members(metric, groups)], probabilities)
    if metric == "equalized_odds":
        return _equalized_odds(_Classes(metric, labels, 2), _members(metric, groups), probabilities)
    if metric == "accuracy":
        return _top_k(_Classes(metric, labels), 1, probabilities)
    if isinstance(metric, str) and (match := re.fullmatch(r"top[-_]?([1-9]\d*)", metric)):
        return _top_k(_Classes(metric, labels), int(match[1]), probabilities)
    if isinstance(metric, str) and metric in _OF_CLASSES:
        score, most = _OF_CLASSES[metric]
        classes = _Classes(metric, labels, most)
        return lambda outputs: score(classes.checked(outputs), classes.indices, probabilities).tolist()
    names = ["accuracy", *_OF_CLASSES, "neg_mean_squared_error", "demographic_parity", "equalized_odds"]
    raise InputError(
        f"Unknown metric {metric!r}. Use {', '.join(map(repr, names))}, 'top5' (any k), or a function of outputs "
        "and labels."
    )


def predictions(outputs: Tensor, probabilities: bool = False) -> Tensor:
    """Classes from outputs [..., classes]. A single output means class 1 above 0, or above 0.5 as a probability."""
    return outputs[..., 0] > (0.5 if probabilities else 0) if outputs.shape[-1] == 1 else outputs.argmax(dim=-1)


def hits(outputs: Tensor, labels: Tensor, k: int = 1, probabilities: bool = False) -> Tensor:
    """Whether each row's label is among its `k` highest outputs."""
    if k == 1:
        return predictions(outputs, probabilities) == labels
    return (outputs.topk(k, dim=-1).indices == labels[..., None]).any(dim=-1)


def log_probabilities(outputs: Tensor, probabilities: bool = False) -> Tensor:
    """From outputs [..., classes]. A single output gives two classes."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    logits = as_logits(outputs) if probabilities else outputs
    return (functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits).log_softmax(dim=-1)


class _Classes:
    """Labels that are class numbers, for a metric that tells at `most` so many classes apart."""

    def __init__(self, name: str, labels: Tensor, most: int | None = None) -> None:
        if labels.numel() != len(labels) or (labels != labels.long()).any() or labels.long().min() < 0:
            raise InputError(
                f"{name} needs one class index (0, 1, ...) a row. Convert the labels, or use "
                "'neg_mean_squared_error' or a function."
            )
        self.name, self.indices, self._most = name, labels.flatten().long(), most
        self._highest = int(self.indices.max())

    def checked(self, outputs: Tensor) -> Tensor:
        outputs = _by_class(self.name, outputs, self._most)
        if self._highest >= (classes := max(outputs.shape[-1], 2)):
            raise InputError(f"A label is {self._highest}, but the model has {classes} classes. Number them from 0.")
        return outputs


def _top_k(classes: _Classes, k: int, probabilities: bool) -> Metric:
    rows, quick = len(classes.indices), QuickCount(classes.indices)

    def score(outputs: Tensor) -> list[float]:
        outputs = classes.checked(outputs)
        if k > outputs.shape[-1]:
            raise InputError(f"top{k} needs at least {k} outputs a row, not {outputs.shape[-1]}. Lower k.")
        counts = quick(outputs, 0.5 if probabilities else 0.0) if k == 1 else None
        if counts is None:
            counts = hits(outputs, classes.indices, k, probabilities).sum(dim=1, dtype=torch.int32).tolist()
        return [count / rows for count in counts]

    return score


def _counts(outputs: Tensor, labels: Tensor, probabilities: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each candidate and class: the rows that are right, that are said to be of it, and that are."""
    guesses = predictions(outputs, probabilities).long()
    empty, ones = guesses.new_zeros(len(guesses), max(outputs.shape[-1], 2)), torch.ones_like(guesses)
    right, said = empty.scatter_add(1, guesses, (guesses == labels).long()), empty.scatter_add(1, guesses, ones)
    return right.cpu().double(), said.cpu().double(), labels.bincount(minlength=empty.shape[1]).cpu().double()


def _balanced_accuracy(outputs: Tensor, labels: Tensor, probabilities: bool) -> Tensor:
    right, _, true = _counts(outputs, labels, probabilities)
    return (right / true).nanmean(dim=1)


def _f1(outputs: Tensor, labels: Tensor, probabilities: bool, *, macro: bool = False) -> Tensor:
    right, said, true = _counts(outputs, labels, probabilities)
    each = 2 * right / (said + true)
    return each.nanmean(dim=1) if macro else each[:, 1].nan_to_num()


def _roc_auc(outputs: Tensor, labels: Tensor, probabilities: bool) -> Tensor:
    """The share of pairs of a positive and a negative row that are in the right order. A tie counts half."""
    values = outputs[..., -1] if probabilities or outputs.shape[-1] == 1 else outputs[..., 1] - outputs[..., 0]
    positive, negative = values[:, labels == 1].contiguous(), values[:, labels == 0].contiguous().sort().values
    if not (pairs := positive.shape[1] * negative.shape[1]):
        raise InputError("roc_auc needs rows of both classes. Add some, or use another metric.")
    below = torch.searchsorted(negative, positive) + torch.searchsorted(negative, positive, right=True)
    return below.sum(dim=1).cpu().double() / (2 * pairs)


def _neg_log_loss(outputs: Tensor, labels: Tensor, probabilities: bool) -> Tensor:
    of_labels = log_probabilities(outputs, probabilities).take_along_dim(labels[None, :, None], dim=2)
    return of_labels.mean(dim=(1, 2))


_OF_CLASSES: dict[str, tuple[Callable[[Tensor, Tensor, bool], Tensor], int | None]] = {
    "balanced_accuracy": (_balanced_accuracy, None),
    "f1": (_f1, 2),
    "f1_macro": (partial(_f1, macro=True), None),
    "roc_auc": (_roc_auc, 2),
    "neg_log_loss": (_neg_log_loss, None),
}


def _neg_mean_squared_error(labels: Tensor) -> Metric:
    targets = labels.reshape(len(labels), -1).to(torch.promote_types(labels.dtype, torch.float32))
    if not targets.isfinite().all():
        raise InputError("The labels hold NaN or infinity. Remove those rows.")

    def score(outputs: Tensor) -> list[float]:
        outputs = outputs.reshape(len(outputs), len(targets), -1)
        if outputs.shape[2] != targets.shape[1]:
            raise InputError(
                f"The model gives {outputs.shape[2]} value(s) a row, and the labels have {targets.shape[1]}. "
                "neg_mean_squared_error needs one label for each."
            )
        return (-(outputs - targets).square().mean(dim=(1, 2))).tolist()

    return score


def _members(name: str, groups: Tensor | None) -> Tensor:
    """[rows, groups], 1 where the row is of the group."""
    if groups is None or groups.numel() != len(groups) or groups.isnan().any() or len(groups.unique()) < 2:
        raise InputError(f"{name} needs groups=, with one value a row and at least two different values.")
    return (groups.flatten()[:, None] == groups.unique()).float()


def _equalized_odds(classes: _Classes, members: Tensor, probabilities: bool) -> Metric:
    """The wider of the gaps in the true-positive and the false-positive rate."""
    cells = [members * (classes.indices == label)[:, None] for label in (0, 1)]
    if not all(each.any(dim=0).all() for each in cells):
        raise InputError("equalized_odds needs rows of both classes in every group. Merge or drop the small groups.")
    gap = _widest_gap(classes.name, cells, probabilities)
    return lambda outputs: gap(classes.checked(outputs))


def _widest_gap(name: str, memberships: list[Tensor], probabilities: bool) -> Metric:
    """Minus the widest gap between two groups' rates of predicting class 1, so 0 is the best score."""
    members = torch.stack(memberships, dim=1)
    sizes = members.sum(dim=0).cpu().double()

    def score(outputs: Tensor) -> list[float]:
        with torch.autocast(outputs.device.type, enabled=False):  # half precision cannot count far
            counts = predictions(_by_class(name, outputs, 2), probabilities).float() @ members.flatten(1)
        rates = counts.cpu().double().view(-1, *sizes.shape) / sizes
        return (rates.amin(dim=2) - rates.amax(dim=2)).amin(dim=1).tolist()

    return score


def _by_class(name: str, outputs: Tensor, most: int | None) -> Tensor:
    if outputs.ndim > 3:
        raise InputError(
            f"A row's output has shape {list(outputs.shape[2:])}, and {name} needs one value a class. "
            "Pass a function as the metric."
        )
    if most and outputs.ndim == 3 and outputs.shape[2] > most:
        other = "'f1_macro' or " if name == "f1" else ""
        raise InputError(f"{name} is defined for two classes. For more, pass {other}a function as the metric.")
    return outputs if outputs.ndim == 3 else outputs[..., None]


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "A metric function must return one number for all rows. Take their mean, for example."
        ) from None
