"""The provider's preparation for guided search: how the key parameters move under shifts of its own making."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from privtune.checks import whole
from privtune.errors import InputError
from privtune.feedback.descent import descend
from privtune.feedback.keys import KeyParameters
from privtune.models.training import classification_loss

Shift = Callable[[Tensor], Tensor]


def learn_directions(
    keys: KeyParameters,
    x: Any,
    y: Any = None,
    *,
    shifts: Iterable[Shift],
    epochs: int = 1,
    rate: float = 0.03,
    batch_size: int = 50,
    batch_stats: bool = False,
    loss: Callable[[Tensor, Tensor], Tensor] = classification_loss,
    seed: int = 0,
) -> Tensor:
    """Directions [shifts, d]: what fine-tuning with Adam on each shift of the public `x` and `y` adds to the keys.

    A shift maps a batch of inputs, on the model's device, to a batch of as many rows. Its draws from torch's generator
    follow `seed`. Set `batch_stats` if the holder will, so that the directions do not repeat what its statistics do.
    """
    shifts = list(shifts) if isinstance(shifts, Iterable) else []
    if not shifts or not all(map(callable, shifts)):
        raise InputError("shifts must be a list of one or more functions, such as [lambda x: x.flip(-1)].")
    epochs, seed, directions = whole("epochs", epochs), whole("seed", seed, 0), []
    for number, shift in enumerate(shifts):
        # The rows come in another order for each shift, so that their noise averages out.
        augment = partial(_shifted, shift, number)
        tuned = descend(keys, x, y, loss, epochs, rate, batch_size, batch_stats, seed + number, augment=augment)
        directions.append(tuned - keys.vector().cpu())
        if not directions[-1].isfinite().all():
            raise InputError(f"Fine-tuning on shifts[{number}] gave NaN. Check what it returns, or lower rate.")
    return torch.stack(directions)


def _shifted(shift: Shift, number: int, inputs: Tensor) -> Tensor:
    shifted = shift(inputs)
    if not isinstance(shifted, Tensor) or shifted.shape[:1] != inputs.shape[:1]:
        found = f"shape {list(shifted.shape)}" if isinstance(shifted, Tensor) else f"a {type(shifted).__name__}"
        raise InputError(f"shifts[{number}] returned {found}. It must return a tensor of the same {len(inputs)} rows.")
    return shifted.to(inputs.device, inputs.dtype if inputs.is_floating_point() else None)
