"""The obvious way to score candidates, which several benchmarks compare with."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import privtune as pt

Metric = Callable[[Tensor, Tensor], Tensor]


def one_pass(keys: pt.KeyParameters, x: Tensor, y: Tensor, metric: Metric, *, batch_stats: bool = False) -> Callable:
    """Scores a candidate with one whole forward pass. In train mode, that pass also estimates batch statistics."""
    model = copy.deepcopy(keys.model).train(batch_stats)
    if x.ndim == 4:  # the holder's layout, so that only the saved work is measured
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    parameters = keys.parameters(model)

    @torch.no_grad()
    def score(theta: Tensor) -> float:
        nn.utils.vector_to_parameters(theta, parameters)
        return float(metric(model(x), y))

    return score


def each(score: Callable[[Tensor], float]) -> Callable[[Tensor], Tensor]:
    return lambda candidates: torch.tensor([score(theta) for theta in candidates], dtype=torch.float64)
