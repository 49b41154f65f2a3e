"""DP (Osia et al., 2020): keep a few principal components, add Laplace noise, and project back.

The name is the paper's. Nothing bounds the sensitivity, so this gives no guarantee of differential privacy.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privtune.checks import positive, whole
from privtune.leakage.defences.base import Filter, Sized
from privtune.leakage.defences.examples import to_fit


@dataclass(frozen=True)
class DP(Filter):
    """The noise has scale 1 / `epsilon`, so what it hides depends on how large the embedding happens to be.

    With a `spread`, the embedding is first rescaled to give its first component that deviation.
    """

    epsilon: float = 0.5
    components: int = 8
    spread: float | None = None

    def __post_init__(self) -> None:
        whole("components", self.components)
        if self.epsilon != math.inf:
            positive("epsilon", self.epsilon)
        if self.spread is not None:
            positive("spread", self.spread)

    def fit(self, embeddings: Any, examples: Any = None) -> nn.Module:
        embeddings = to_fit(embeddings)
        variances, directions = torch.linalg.eigh(torch.atleast_2d(embeddings.double().T.cov()))
        gain = 1.0 if self.spread is None else self.spread / max(float(variances[-1]), 1e-24) ** 0.5
        return _Laplace(
            embeddings.mean(dim=0), directions[:, -self.components :].to(embeddings), gain, 1 / self.epsilon
        )


class _Laplace(Sized):
    gain: Tensor
    scale: Tensor
    mean: Tensor
    directions: Tensor

    def __init__(self, mean: Tensor, directions: Tensor, gain: float, scale: float) -> None:
        super().__init__(mean, gain=gain, scale=scale)
        self.register_buffer("mean", mean)
        self.register_buffer("directions", directions.contiguous())

    def forward(self, embeddings: Tensor) -> Tensor:
        components = self.gain * (embeddings - self.mean) @ self.directions
        first, second = components.new_empty(2, *components.shape).exponential_()  # their difference is Laplace's
        return (components + self.scale * (first - second)) @ self.directions.T + self.gain * self.mean
