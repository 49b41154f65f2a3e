"""Siamese fine-tuning (Chopra et al., 2005), which with DP after it is the paper's S-DP."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from privtune.leakage.defences.base import Defence, Examples, descend, trainable
from privtune.leakage.training import Network
from privtune.models.gradients import Gradients
from privtune.models.training import seeded


@dataclass(frozen=True)
class Siamese(Defence):
    """Draws the embeddings of each main class together, which leaves less room for anything else."""

    rate: float = 1e-3
    epochs: int = 3

    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        network = copy.deepcopy(network)

        def loss(index: Tensor) -> Tensor:
            embeddings, labels = network.augmented(examples.images[index]), examples.main[index]
            return functional.cross_entropy(network.head(embeddings, labels), labels) + contrastive(embeddings, labels)

        with seeded(seed):
            descend(network, Gradients(loss, trainable(network)), len(examples.main), self.rate, self.epochs)
        return network


def contrastive(embeddings: Tensor, labels: Tensor, margin: float = 1.0) -> Tensor:
    """Over all pairs: the squared distance within a class, and between classes the squared gap to `margin`."""
    squares = embeddings.square().sum(dim=1)
    squared = (squares[:, None] + squares - 2 * embeddings @ embeddings.T).clamp(min=1e-8)
    return torch.where(labels[:, None] == labels, squared, (margin - squared.sqrt()).relu().square()).mean()
