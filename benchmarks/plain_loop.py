"""The obvious way to score candidates, which several benchmarks compare with."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import privtune as pt

Metric = Callable[[Tensor, Tensor], Tensor]


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    guesses = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(dim=1)
    return (guesses == labels).sum() / len(labels)


def one_pass(
    keys: pt.KeyParameters, x: Tensor, y: Tensor, metric: Metric, *, batch_stats: int | None = None
) -> Callable:
    """Scores a candidate with one whole forward pass. In train mode, that pass also estimates batch statistics."""
    model = copy.deepcopy(keys.model).train(bool(batch_stats))
    if x.ndim == 4:  # the holder's layout, so that only the saved work is measured
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    parameters = keys.parameters(model)

    @torch.no_grad()
    def score(theta: Tensor) -> float:
        nn.utils.vector_to_parameters(theta, parameters)
        outputs = torch.cat([model(part) for part in x.split(batch_stats)]) if batch_stats else model(x)
        return float(metric(outputs, y))

    return score


def each(score: Callable[[Tensor], float]) -> Callable[[Tensor], Tensor]:
    return lambda candidates: torch.tensor([score(theta) for theta in candidates], dtype=torch.float64)
