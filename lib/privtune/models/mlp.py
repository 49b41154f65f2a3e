"""The feedback paper's three-layer perceptron."""

from torch import nn


def mlp(inputs: int, width: int) -> nn.Sequential:
    """A binary classifier with one logit. Its last layer has no bias, so exactly `width` parameters."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, 1, bias=False),
    )


def projector(inputs: int, hidden: int, width: int) -> nn.Sequential:
    """What is trained on top of frozen features, and gives an embedding of `width` values."""
    return nn.Sequential(
        *(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
        *(nn.Linear(hidden, width), nn.BatchNorm1d(width), nn.ReLU()),
    )
