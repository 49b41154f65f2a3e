"""LEACE (Belrose et al., 2023), from the concept-erasure package. It is not one of the paper's defences."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn import functional

from privtune.leakage.defences.base import Filter
from privtune.leakage.defences.examples import private_classes, to_fit


@dataclass(frozen=True)
class LEACE(Filter):
    """The least change to the embedding that gives all private classes one mean, which stops linear adversaries."""

    def fit(self, embeddings: Any, examples: Any = None) -> nn.Module:
        with warnings.catch_warnings(action="ignore"):  # it imports through an interface that torch has deprecated
            from concept_erasure import LeaceEraser

        embeddings = to_fit(embeddings)
        classes = functional.one_hot(private_classes(examples, len(embeddings))).to(embeddings.device)
        # The default tolerance would leave weak leaks in, which whitening then finds.
        eraser = LeaceEraser.fit(embeddings.double(), classes.double(), svd_tol=1e-6)
        layer, mean = nn.Linear(*eraser.P.shape), embeddings.double().mean(dim=0)
        layer.load_state_dict({"weight": eraser.P, "bias": mean - eraser.P @ mean})
        return layer.to(embeddings)
