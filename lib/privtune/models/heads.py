"""Classifiers on an embedding. Each returns logits, and uses labels only for a margin, only in train mode."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from privtune.errors import InputError

HEADS = ("Linear", "CosFace", "ArcFace")
_SCALE = 64.0


def head(kind: str, inputs: int, classes: int, hidden: int) -> nn.Module:
    """`hidden` is the width of the Linear head, 4,096 in the paper."""
    if kind not in HEADS:
        raise InputError(f"Unknown head '{kind}'. Choose from: {', '.join(HEADS)}.")
    return LinearHead(inputs, classes, hidden) if kind == "Linear" else MarginHead(inputs, classes, kind == "ArcFace")


class LinearHead(nn.Module):
    """What the paper calls Linear: VGG's three fully connected layers."""

    def __init__(self, inputs: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout()),
            nn.Linear(hidden, classes),
        )

    def forward(self, embeddings: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.layers(embeddings)


class MarginHead(nn.Module):
    """Scaled cosines to one direction a class. CosFace takes 0.35 off the true one; ArcFace adds 0.5 to its angle."""

    def __init__(self, inputs: int, classes: int, angular: bool) -> None:
        super().__init__()
        self.directions, self.angular = (nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, inputs))), angular)

    def forward(self, embeddings: Tensor, labels: Tensor | None = None) -> Tensor:
        cosines = functional.linear(functional.normalize(embeddings), functional.normalize(self.directions))
        if self.training and labels is not None:
            true = cosines.gather(1, labels[:, None])
            cosines = cosines.scatter(1, labels[:, None], _turned(true, 0.5) if self.angular else true - 0.35)
        return _SCALE * cosines


def _turned(cosines: Tensor, margin: float) -> Tensor:
    angles = cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos() + margin
    # Past pi the cosine would rise again, and reward a worse embedding.
    return torch.where(angles < math.pi, angles.cos(), cosines - margin * math.sin(margin))
