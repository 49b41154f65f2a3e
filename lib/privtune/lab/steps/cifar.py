"""The CIFAR-10 source network, and its adaptation to a corruption."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from privtune.lab.handles import DataHandle
from privtune.models import fit, flip_and_shift, predict, resnet26, seeded


def as_batch(images: np.ndarray) -> Tensor:
    """Images [rows, height, width, 3] as torch wants them, still uint8 and with channels last in memory."""
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def pretrain(
    data: DataHandle, width: int, rows: int, epochs: int, seed: int, device: torch.device
) -> dict[str, Any]:
    """Train ResNet-26 on the first `rows` clean training images, and test it on the clean test images."""
    train, test = data.load()["train"], data.load()["test"]
    with seeded(seed):
        model = resnet26(width).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(
        model.parameters(), 0.2, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
    )
    x, y = as_batch(train.x[:rows]), train.y[:rows]
    fit(model, x, y, optimizer, epochs=epochs, batch_size=128, seed=seed, anneal=True, augment=flip_and_shift)
    correct = predict(model.eval(), as_batch(test.x)).argmax(dim=1).numpy() == test.y
    return {"accuracy": 100 * correct.mean(), "weights": model.state_dict()}
