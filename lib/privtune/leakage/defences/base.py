"""What a defence is given, and the two ways in which one changes a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privtune.devices import worthwhile
from privtune.errors import TrialFailed
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Network, trained_head
from privtune.models.training import seeded, shuffled

BATCH = 100
_REFIT = Recipe(BATCH, "cross-entropy", "Adam", 1e-3, weight_decay=0.0)
_REFIT_STEPS = 600


@dataclass(frozen=True)
class Examples:
    """The provider's training images with both of their labels, all on the network's device."""

    images: Tensor
    main: Tensor
    private: Tensor


class Defence(ABC):
    @abstractmethod
    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        """A new network; `network` is not changed. `hidden` is the width of any head that the defence trains."""


class Filter(Defence):
    """A defence that leaves the body alone, and passes its embeddings through one more module."""

    @abstractmethod
    def fit(self, embeddings: Tensor, examples: Examples) -> nn.Module:
        """That module, from the examples' `embeddings` and on their device."""

    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        return self.attach(network, network.embed(examples.images), examples, hidden, seed)

    def attach(self, network: Network, embeddings: Tensor, examples: Examples, hidden: int, seed: int) -> Network:
        """`apply`, for a caller that has the examples' embeddings. The result's body is the old one and the filter."""
        embeddings = embeddings.to(worthwhile(examples.images.device, embeddings.shape[1] * hidden))
        with seeded(seed):
            module = self.fit(embeddings, examples).eval()
            with torch.no_grad():
                filtered = module(embeddings)
        if not filtered.isfinite().all():
            raise TrialFailed("diverged")
        # The old head has never seen filtered embeddings, and would make every defence look worse than it is.
        centre, epochs = Centre(filtered), -(-_REFIT_STEPS * BATCH // len(filtered))
        head = trained_head(centre(filtered), examples.main, _REFIT, epochs, hidden, seed, balanced=False)
        defended = Network(nn.Sequential(network.body, module), nn.Sequential(centre, head), network.pixels)
        return defended.to(examples.images.device).eval()


class Centre(nn.Module):
    """Moves and scales embeddings so that those given have mean 0 and, over all their values, deviation 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", embeddings.mean(dim=0))
        self.register_buffer("deviation", embeddings.var(dim=0).mean().sqrt().clamp(min=1e-12))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.deviation


def descend(
    model: nn.Module, gradients: Callable[[Tensor], object], rows: int, rate: float, epochs: int, batch: int = BATCH
) -> None:
    """Adam on the `gradients` of each batch of row numbers, at a rate that falls evenly to zero."""
    optimizer, device = torch.optim.Adam(model.train().parameters(), rate, fused=True), next(model.parameters()).device
    for epoch in range(epochs):
        for step, index in enumerate(parts := shuffled(rows, batch, device)):
            optimizer.param_groups[0]["lr"] = rate * (1 - (epoch + step / len(parts)) / epochs)
            gradients(index)
            optimizer.step()
    model.eval().zero_grad()
