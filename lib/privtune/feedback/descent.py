"""Fine-tune the key parameters by gradient descent, for those who do see the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privtune.checks import positive, whole
from privtune.errors import InputError
from privtune.feedback.batch_statistics import use_batch_statistics
from privtune.feedback.keys import KeyParameters
from privtune.feedback.probabilities import as_logits, gives_probabilities
from privtune.inputs import call, explained, main_output, mapped, on_device
from privtune.models.training import classification_loss, fit, seeded
from privtune.rows import Rows, as_rows

Loss = Callable[[Tensor, Tensor], Tensor]
_IGNORED = -100  # the label that torch's cross-entropy skips


def descend(
    keys: KeyParameters,
    x: Any,
    y: Any,
    loss: Loss,
    epochs: int,
    rate: float,
    batch_size: int,
    batch_stats: bool,
    seed: int,
    *,
    anneal: bool = True,
    augment: Callable[[Any], Any] | None = None,
) -> Tensor:
    """The key parameters after Adam on `loss`, on the CPU. The rest of the model stays frozen, in eval mode."""
    model = keys.apply(keys.vector()).requires_grad_(False)
    rows = as_rows(x, y, keys.model)
    if batch_stats:
        use_batch_statistics(model)
    probe = on_device(rows.inputs(slice(2)), keys.parameters()[0].device)
    with explained(probe), torch.no_grad(), seeded(0):
        outputs = main_output(call(model, mapped(torch.clone, probe)))
        to_logits = loss in (classification_loss, entropy) and gives_probabilities(model, probe, outputs)
    rows.check_classes(outputs)
    _check_labels(loss, rows, outputs)

    def objective(output: Any, labels: Tensor) -> Tensor:
        outputs = main_output(output)
        value = loss(as_logits(outputs.reshape(len(outputs), -1)) if to_logits else outputs, labels)
        if not value.requires_grad:
            raise InputError("The loss does not depend on the key parameters. Select ones that lead to the output.")
        return value

    fit(
        model,
        rows,
        None,
        torch.optim.Adam([p.requires_grad_() for p in keys.parameters(model)], positive("rate", rate)),
        epochs=whole("epochs", epochs, 0),
        batch_size=whole("batch_size", batch_size),
        seed=seed,
        loss=objective,
        anneal=anneal,
        augment=augment,
    )
    return keys.vector(model).cpu()


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return (outputs - labels.reshape(outputs.shape).to(outputs)).square().mean()


def entropy(outputs: Tensor, _: Tensor) -> Tensor:
    logits = outputs.reshape(len(outputs), -1)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1).mean()


def _check_labels(loss: Loss, rows: Rows, outputs: Tensor) -> None:
    labels, width = rows.y.double(), outputs[0].numel()
    if loss is squared_error:
        if rows.classes is not None or labels[0].numel() != width or not labels.isfinite().all():
            raise InputError(f"Squared error needs {width} finite number(s) a row as labels, one for each output.")
    elif loss is classification_loss:
        if width == 1:
            meant, needed = (labels >= 0) & (labels <= 1), "from 0 to 1"
        else:
            meant = (labels == labels.round()) & (labels >= 0) & (labels < width) | (labels == _IGNORED)
            needed = f"that is a class number from 0 to {width - 1}"
        if labels.numel() != len(labels) or (width > 1 and outputs.ndim > 2) or not meant.all():
            found = f"such as {labels[~meant][0]:g}" if not meant.all() else f"of shape {list(labels.shape)}"
            raise InputError(
                f"Cross-entropy on outputs of shape {list(outputs.shape[1:])} needs one label a row {needed}, not "
                f"labels {found}. Convert them, or pass another loss=, such as 'squared_error' for regression."
            )


def chosen_loss(loss: str | Loss) -> Loss:
    named = {"cross_entropy": classification_loss, "squared_error": squared_error}
    if not callable(loss) and loss not in named:
        raise InputError(
            f"Unknown loss {loss!r}. Use {', '.join(map(repr, named))}, or a function of outputs and labels."
        )
    return loss if callable(loss) else named[loss]
