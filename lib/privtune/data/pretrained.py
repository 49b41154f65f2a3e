"""Pre-trained networks, which are downloaded under the same rule as data."""

from pathlib import Path

import torch
from torchvision.models import ResNet50_Weights, resnet50

from privtune.data.files.download import offline
from privtune.errors import MissingData

__all__ = ["imagenet_resnet50", "offline"]


def imagenet_resnet50() -> torch.nn.Module:
    weights = ResNet50_Weights.IMAGENET1K_V1
    file = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    if offline() and not file.exists():
        raise MissingData(
            f"Missing ResNet-50's ImageNet weights, and PRIVTUNE_OFFLINE forbids downloads. You can get {weights.url} "
            f"yourself and save it as {file}."
        )
    return resnet50(weights=weights)
