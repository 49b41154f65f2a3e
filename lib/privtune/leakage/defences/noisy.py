"""Noisy: Gaussian noise on every value of the embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privtune.checks import positive
from privtune.leakage.defences.base import Centre, Filter, Sized
from privtune.leakage.defences.examples import to_fit


@dataclass(frozen=True)
class Noisy(Filter):
    """`noise` is in units of the embedding's own deviation, which differs a hundredfold between networks."""

    noise: float = 1.0

    def __post_init__(self) -> None:
        if self.noise != 0:
            positive("noise", self.noise)

    def fit(self, embeddings: Any, examples: Any = None) -> nn.Module:
        embeddings = to_fit(embeddings)
        return _Gaussian(embeddings, deviation=self.noise * float(Centre(embeddings).deviation))


class _Gaussian(Sized):
    deviation: Tensor

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings + self.deviation * torch.randn_like(embeddings)
