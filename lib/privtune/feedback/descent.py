"""Fine-tune the key parameters by gradient descent, for those who do see the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privtune.checks import positive, whole
from privtune.feedback.batch_statistics import use_batch_statistics
from privtune.feedback.evaluation import main_output
from privtune.feedback.keys import KeyParameters
from privtune.models.training import fit


def descend(
    keys: KeyParameters,
    x: Any,
    y: Any,
    loss: Callable[[Tensor, Tensor], Tensor],
    epochs: int,
    rate: float,
    batch_size: int,
    batch_stats: bool,
    seed: int,
    *,
    anneal: bool = True,
    augment: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The key parameters after Adam on `loss`, on the CPU. The rest of the model stays frozen, in eval mode."""
    model = keys.apply(keys.vector()).requires_grad_(False)
    if batch_stats:
        use_batch_statistics(model)
    fit(
        model,
        x,
        y,
        torch.optim.Adam([p.requires_grad_() for p in keys.parameters(model)], positive("rate", rate)),
        epochs=whole("epochs", epochs, 0),
        batch_size=whole("batch_size", batch_size),
        seed=seed,
        loss=lambda outputs, labels: loss(main_output(outputs), labels),
        anneal=anneal,
        augment=augment,
    )
    return keys.vector(model).cpu()
