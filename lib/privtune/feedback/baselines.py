"""What the searches are compared with. Each returns key parameters, as a search does.

Test-time BN is `holder.finalize(ini(keys))`, for a holder with `batch_stats`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privtune.checks import positive, whole
from privtune.feedback.batch_statistics import use_batch_statistics
from privtune.feedback.evaluation import main_output
from privtune.feedback.keys import KeyParameters
from privtune.models.training import classification_loss, fit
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
    return _descend(keys, x, y, classification_loss, epochs, rate, batch_size, batch_stats, seed, anneal=True)


def tent(
    keys: KeyParameters, x: Any, *, epochs: int = 1, rate: float = 1e-3, batch_size: int = 200, seed: int = 0
) -> Tensor:
    """Tent (Wang et al., 2021): lower the entropy of the predictions under batch statistics. It sees the inputs."""
    no_labels = Rows(x, labelled=False).y
    return _descend(keys, x, no_labels, _entropy, epochs, rate, batch_size, True, seed, anneal=False)


def _entropy(outputs: Tensor, _: Tensor) -> Tensor:
    logits = outputs.reshape(len(outputs), -1)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1).mean()


def _descend(
    keys: KeyParameters,
    x: Any,
    y: Any,
    loss: Callable[[Tensor, Tensor], Tensor],
    epochs: int,
    rate: float,
    batch_size: int,
    batch_stats: bool,
    seed: int,
    anneal: bool,
) -> Tensor:
    model = keys.apply(keys.vector()).requires_grad_(False)
    if batch_stats:
        use_batch_statistics(model)
    optimizer = torch.optim.Adam([p.requires_grad_() for p in keys.parameters(model)], positive("rate", rate))
    fit(
        model,
        x,
        y,
        optimizer,
        epochs=whole("epochs", epochs, 0),
        batch_size=whole("batch_size", batch_size),
        seed=seed,
        loss=lambda outputs, labels: loss(main_output(outputs), labels),
        anneal=anneal,
    )
    return keys.vector(model).cpu()
