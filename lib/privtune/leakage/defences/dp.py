"""DP (Osia et al., 2020): keep a few principal components, add Laplace noise, and project back.

The name is the paper's. Nothing bounds the sensitivity, so this gives no guarantee of differential privacy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privtune.leakage.defences.base import Examples, Filter


@dataclass(frozen=True)
class DP(Filter):
    """The noise has scale 1 / `epsilon`, so what it hides depends on how large the embedding happens to be.

    With a `spread`, the embedding is first rescaled to give its first component that deviation.
    """

    epsilon: float = 0.5
    components: int = 8
    spread: float | None = None

    def fit(self, embeddings: Tensor, examples: Examples) -> nn.Module:
        variances, directions = torch.linalg.eigh(embeddings.double().T.cov())
        gain = 1.0 if self.spread is None else self.spread / max(float(variances[-1]), 1e-24) ** 0.5
        return _Laplace(embeddings.mean(dim=0), directions[:, -self.components :].float(), gain, 1 / self.epsilon)


class _Laplace(nn.Module):
    mean: Tensor
    directions: Tensor

    def __init__(self, mean: Tensor, directions: Tensor, gain: float, scale: float) -> None:
        super().__init__()
        self.gain, self.scale = gain, scale
        self.register_buffer("mean", mean)
        self.register_buffer("directions", directions)

    def forward(self, embeddings: Tensor) -> Tensor:
        components = self.gain * (embeddings - self.mean) @ self.directions
        first, second = components.new_empty(2, *components.shape).exponential_()  # their difference is Laplace's
        return (components + self.scale * (first - second)) @ self.directions.T + self.gain * self.mean
