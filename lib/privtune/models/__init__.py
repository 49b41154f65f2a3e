"""The papers' networks, and the gradient training that they share."""

from privtune.models.mlp import mlp
from privtune.models.resnet import resnet26
from privtune.models.text import TextCNN
from privtune.models.training import fit, flip_and_shift, predict, seeded

__all__ = ["TextCNN", "fit", "flip_and_shift", "mlp", "predict", "resnet26", "seeded"]
