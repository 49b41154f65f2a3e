"""What a data holder can report. Each metric maps outputs [candidates, rows, ...] to scores; higher is better."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privtune.errors import InputError

Metric = Callable[[Tensor], list[float]]


def build_metric(metric: Any, labels: Tensor, groups: Tensor | None) -> Metric:
    """The metric with this name, or around this function of one candidate's outputs and the labels."""
    if callable(metric):
        return lambda outputs: [_number(metric(each, labels)) for each in outputs]
    if metric == "accuracy":
        return _top_k(labels, 1)
    if isinstance(metric, str) and (match := re.fullmatch(r"top[-_]?([1-9]\d*)", metric)):
        return _top_k(labels, int(match[1]))
    if metric == "demographic_parity":
        return _demographic_parity(groups)
    raise InputError(
        f"Unknown metric {metric!r}. Use 'accuracy', 'top5' (any k), 'demographic_parity', or a function of "
        "outputs and labels."
    )


def predictions(outputs: Tensor) -> Tensor:
    """Classes from outputs [..., classes]. A single output is a logit: class 1 if it is above zero."""
    return outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(dim=-1)


def hits(outputs: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """Whether each row's label is among its `k` highest outputs."""
    if k == 1:
        return predictions(outputs) == labels
    return (outputs.topk(k, dim=-1).indices == labels[..., None]).any(dim=-1)


def _top_k(labels: Tensor, k: int) -> Metric:
    if labels.numel() != len(labels) or (labels != labels.long()).any() or labels.long().min() < 0:
        raise InputError("Accuracy needs one class index (0, 1, ...) a row. Convert the labels, or pass a function.")
    indices = labels.flatten().long()
    rows, highest, binary = len(indices), int(indices.max()), indices.bool()

    def score(outputs: Tensor) -> list[float]:
        outputs = _by_class(outputs)
        classes = max(outputs.shape[-1], 2)
        if highest >= classes:
            raise InputError(f"A label is {highest}, but the model has {classes} classes. Number them from 0.")
        if k > outputs.shape[-1]:
            raise InputError(f"top{k} needs at least {k} outputs a row, not {outputs.shape[-1]}. Lower k.")
        found = hits(outputs, binary if outputs.shape[-1] == 1 else indices, k)
        return [count / rows for count in found.sum(dim=1, dtype=torch.int32).tolist()]

    return score


def _demographic_parity(groups: Tensor | None) -> Metric:
    """Minus the widest gap between two groups' rates of predicting class 1, so 0 is the best score."""
    if groups is None or groups.numel() != len(groups) or groups.isnan().any() or len(groups.unique()) < 2:
        raise InputError("demographic_parity needs groups=, with one value a row and at least two different values.")
    members = (groups.flatten()[:, None] == groups.unique()).float()
    sizes = members.sum(dim=0).cpu().double()

    def score(outputs: Tensor) -> list[float]:
        outputs = _by_class(outputs)
        if outputs.shape[-1] > 2:
            raise InputError("demographic_parity is defined for two classes. For more, pass a function as the metric.")
        rates = (predictions(outputs).float() @ members).cpu().double() / sizes
        return (rates.amin(dim=1) - rates.amax(dim=1)).tolist()

    return score


def _by_class(outputs: Tensor) -> Tensor:
    if outputs.ndim > 3:
        raise InputError(
            f"A row's output has shape {list(outputs.shape[2:])}, and the named metrics need one value a class. "
            "Pass a function as the metric."
        )
    return outputs if outputs.ndim == 3 else outputs[..., None]


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "A metric function must return one number for all rows. Take their mean, for example."
        ) from None
