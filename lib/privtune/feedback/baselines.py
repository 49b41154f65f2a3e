"""What the searches are compared with. Each returns key parameters, as a search does.

Test-time BN is `holder.finalize(ini(keys))`, for a holder with `batch_stats`.
"""

from typing import Any

import torch
from torch import Tensor

from privtune.feedback.descent import descend
from privtune.feedback.keys import KeyParameters
from privtune.models.training import classification_loss
from privtune.rows import Rows


def ini(keys: KeyParameters) -> Tensor:
    """The pre-trained model as it is."""
    return keys.vector().cpu()


def opt(
    keys: KeyParameters,
    x: Any,
    y: Any = None,
    *,
    epochs: int = 50,
    rate: float = 0.01,
    batch_size: int = 100,
    batch_stats: bool = False,
    seed: int = 0,
) -> Tensor:
    """Ordinary fine-tuning of the key parameters with Adam. It sees the inputs and the labels."""
    return descend(keys, x, y, classification_loss, epochs, rate, batch_size, batch_stats, seed)


def tent(
    keys: KeyParameters, x: Any, *, epochs: int = 1, rate: float = 1e-3, batch_size: int = 200, seed: int = 0
) -> Tensor:
    """Tent (Wang et al., 2021): lower the entropy of the predictions under batch statistics. It sees the inputs."""
    no_labels = Rows(x, labelled=False).y
    return descend(keys, x, no_labels, _entropy, epochs, rate, batch_size, True, seed, anneal=False)


def _entropy(outputs: Tensor, _: Tensor) -> Tensor:
    logits = outputs.reshape(len(outputs), -1)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1).mean()
