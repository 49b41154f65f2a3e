"""Pre-trained networks, which are downloaded under the same rule as data."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor
from torchvision.models import ResNet50_Weights, resnet50
from tqdm import tqdm

from privtune.data.base import Data
from privtune.data.files.download import offline
from privtune.errors import MissingData, extra
from privtune.files import write_atomically

__all__ = ["dinov2_features", "imagenet_resnet50", "offline", "stand_in_features"]

DINOV2, FEATURES = "facebook/dinov2-small", 768
_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's


def imagenet_resnet50() -> torch.nn.Module:
    weights = ResNet50_Weights.IMAGENET1K_V1
    file = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    if offline() and not file.exists():
        raise MissingData(
            f"Missing ResNet-50's ImageNet weights, and PRIVTUNE_OFFLINE forbids downloads. You can get {weights.url} "
            f"yourself and save it as {file}."
        )
    return resnet50(weights=weights)


def dinov2_features(images: Data) -> dict[str, Tensor]:
    """DINOv2's class token and mean patch token for each part's images. They are kept in the user's cache folder."""
    file = user_cache_path("privtune") / "features" / f"dinov2-small-{images.fingerprint}.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):  # other workers want the same
        if not file.exists():
            network = _dinov2()
            features = {name: _tokens(network, part.x) for name, part in images.parts.items()}
            write_atomically(file, safetensors.torch.save(features, {"format": "1"}))
    return safetensors.torch.load_file(file)


def stand_in_features(images: Data) -> dict[str, Tensor]:
    """As many features with no network: each image shrunk to 16 pixels."""
    pixels = {name: torch.tensor(part.x).permute(0, 3, 1, 2).float() for name, part in images.parts.items()}
    return {name: torch.nn.functional.adaptive_avg_pool2d(each, 16).flatten(1) for name, each in pixels.items()}


def _dinov2() -> Any:
    try:
        return extra("transformers", "foundation").AutoModel.from_pretrained(DINOV2, local_files_only=offline()).eval()
    except OSError:
        cause = "PRIVTUNE_OFFLINE forbids downloads" if offline() else "the Hugging Face hub could not be reached"
        raise MissingData(
            f"Missing the model {DINOV2}, and {cause}. Run `hf download {DINOV2}` where the hub can be reached, and "
            "point HF_HOME at a copy of that cache. The quick profile without --data needs no model."
        ) from None


@torch.no_grad()
def _tokens(network: Any, images: np.ndarray) -> Tensor:
    parts = []
    for start in tqdm(range(0, len(images), 50), desc="DINOv2", unit="batch", delay=20, mininterval=5, leave=False):
        pixels = (torch.tensor(images[start : start + 50]) / 255 - _MEAN) / _DEVIATION
        tokens = network(pixels.permute(0, 3, 1, 2)).last_hidden_state
        parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
    return torch.cat(parts)
