"""Noisy: Gaussian noise on every value of the embedding."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privtune.leakage.defences.base import Centre, Examples, Filter


@dataclass(frozen=True)
class Noisy(Filter):
    """`noise` is in units of the embedding's own deviation, which differs a hundredfold between networks."""

    noise: float = 1.0

    def fit(self, embeddings: Tensor, examples: Examples) -> nn.Module:
        return _Gaussian(self.noise * float(Centre(embeddings).deviation))


class _Gaussian(nn.Module):
    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings + self.deviation * torch.randn_like(embeddings)
