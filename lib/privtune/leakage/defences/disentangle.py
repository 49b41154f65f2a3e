"""DL: PFRNet (Bortolato et al., 2020), an autoencoder that sets the private attribute aside."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from privtune.checks import whole
from privtune.errors import InputError
from privtune.leakage.defences.base import Centre, Filter, descend
from privtune.leakage.defences.examples import private_classes, to_fit
from privtune.models.gradients import Gradients

_BATCH = 500  # a batch must show the moments of every class


@dataclass(frozen=True)
class DL(Filter):
    """Two encoders share the work of reconstruction, and only the wider one's code is released.

    That code is to have the same first and second moments in every private class, and the other code different
    ones. `weight` sets this against reconstruction, and `aside` is the share of the width that is held back.
    """

    weight: float = 0.01
    aside: float = 0.05
    epochs: int = 30

    def __post_init__(self) -> None:
        whole("epochs", self.epochs, 0)
        if not 0 <= self.aside < 1:
            raise InputError(f"aside is a share of the width, so it must be from 0 to under 1, not {self.aside}.")

    def fit(self, embeddings: Any, examples: Any = None) -> nn.Module:
        embeddings = to_fit(embeddings)
        centre, width = Centre(embeddings), embeddings.shape[1]
        x, members = centre(embeddings), functional.one_hot(private_classes(examples, len(embeddings))).to(embeddings)
        held = max(1, round(self.aside * width))
        if held >= width:
            raise InputError(f"DL holds {held} of {width} value(s) back, which leaves none. Use a wider embedding.")
        # Without a fixed scale, a code could match its moments by shrinking, and hide nothing.
        released, secret = (
            nn.Sequential(_layers(width, size), nn.BatchNorm1d(size, affine=False)) for size in (width - held, held)
        )
        model = nn.ModuleList([released, secret, decoder := _layers(width, width)]).to(x)

        def loss(index: Tensor) -> Tensor:
            free, bound = released(x[index]), secret(x[index])
            moments = moment_gap(free, members[index]) + (-moment_gap(bound, members[index])).exp()
            return functional.mse_loss(decoder(torch.cat([free, bound], dim=1)), x[index]) + self.weight * moments

        descend(model, Gradients(loss, model.parameters()), len(x), 3e-3, self.epochs, _BATCH)
        return nn.Sequential(centre, released)


def moment_gap(codes: Tensor, members: Tensor) -> Tensor:
    """How far the classes' first and second moments lie from the whole batch's, each class counting by its size."""
    counts, moments = members.sum(dim=0)[:, None], torch.cat([codes, codes.square()], dim=1)
    gaps = members.T @ moments / counts.clamp(min=1) - moments.mean(dim=0)
    return (counts * gaps.square()).sum() / len(codes)


def _layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, outputs))
