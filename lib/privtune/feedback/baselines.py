"""What the searches are compared with. Each returns key parameters, as a search does.

Test-time BN is `holder.finalize(ini(keys))`, for a holder with `batch_stats`.
"""

from typing import Any

from torch import Tensor

from privtune.errors import InputError
from privtune.feedback.batch_statistics import batch_norms
from privtune.feedback.descent import Loss, chosen_loss, descend, entropy
from privtune.feedback.keys import KeyParameters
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
    loss: str | Loss = "cross_entropy",
    seed: int = 0,
) -> Tensor:
    """Ordinary fine-tuning of the key parameters with Adam. It sees the inputs and the labels.

    `loss` is "cross_entropy", "squared_error" for regression, or a function of outputs and labels.
    """
    return _finite(descend(keys, x, y, chosen_loss(loss), epochs, rate, batch_size, batch_stats, seed))


def tent(
    keys: KeyParameters, x: Any, *, epochs: int = 1, rate: float = 1e-3, batch_size: int = 200, seed: int = 0
) -> Tensor:
    """Tent (Wang et al., 2021): lower the entropy of the predictions. It sees the inputs.

    Batch-normalisation layers, if the model has any, use each batch's statistics.
    """
    rows, batch_stats = Rows(x, labelled=False, model=keys.model), bool(batch_norms(keys.model))
    return _finite(descend(keys, rows, None, entropy, epochs, rate, batch_size, batch_stats, seed, anneal=False))


def _finite(theta: Tensor) -> Tensor:
    if not theta.isfinite().all():
        raise InputError("Fine-tuning gave NaN. Check the inputs for missing or infinite values, or lower rate.")
    return theta
