"""Two pairs of Gaussians in the plane: the feedback paper's toy problem."""

import torch
from torch import Tensor

# For each domain, the two classes' means and their standard deviations along x and y.
DOMAINS = {"source": ([[2.1, 4.0], [5.4, 3.6]], [0.7, 0.7]), "target": ([[4.1, 5.0], [5.7, 4.8]], [0.1, 1.5])}


def gaussians(domain: str, rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """Points and their labels, which alternate."""
    means, deviations = map(torch.tensor, DOMAINS[domain])
    labels = torch.arange(rows) % 2
    generator = torch.Generator().manual_seed(2 * int(seed) + (domain == "target"))
    return means[labels] + deviations * torch.randn(rows, 2, generator=generator), labels
