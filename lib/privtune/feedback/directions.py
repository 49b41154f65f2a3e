"""The provider's preparation for guided search: how the key parameters move under shifts of its own making."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from privtune.checks import whole
from privtune.errors import InputError
from privtune.feedback.descent import Loss, chosen_loss, descend
from privtune.feedback.keys import KeyParameters
from privtune.inputs import Batch, length
from privtune.models.training import classification_loss
from privtune.rows import Rows

Shift = Callable[[Any], Any]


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
    loss: str | Loss = classification_loss,
    seed: int = 0,
) -> Tensor:
    """Directions [shifts, d]: what fine-tuning with Adam on each shift of the public `x` and `y` adds to the keys.

    A shift maps a batch of inputs (a tensor, tuple or dict), on the model's device, to a like batch of as many rows.
    Its draws from torch's generator follow `seed`. Set `batch_stats` if the holder will, so that the directions do not
    repeat what its statistics do.
    """
    shifts = list(shifts) if isinstance(shifts, Iterable) else []
    if not shifts or not all(map(callable, shifts)):
        raise InputError("shifts must be a list of one or more functions, such as [lambda x: x.flip(-1)].")
    epochs, seed, directions = whole("epochs", epochs), whole("seed", seed, 0), []
    rows, loss = Rows(x, y, model=keys.model), chosen_loss(loss)
    for number, shift in enumerate(shifts):
        # The rows come in another order for each shift, so that their noise averages out.
        augment = partial(_shifted, shift, number)
        tuned = descend(keys, rows, None, loss, epochs, rate, batch_size, batch_stats, seed + number, augment=augment)
        directions.append(tuned - keys.vector().cpu())
        if not directions[-1].isfinite().all():
            raise InputError(f"Fine-tuning on shifts[{number}] gave NaN. Check what it returns, or lower rate.")
    return torch.stack(directions)


def _shifted(shift: Shift, number: int, inputs: Batch) -> Batch:
    shifted, rows = shift(inputs), length(inputs)

    def like(new: Any, old: Tensor) -> Tensor:
        if not isinstance(new, Tensor) or new.shape[:1] != (rows,):
            found = f"shape {list(new.shape)}" if isinstance(new, Tensor) else f"a {type(new).__name__}"
            raise InputError(f"shifts[{number}] returned {found}. It must return a tensor of the same {rows} rows.")
        return new.to(old.device, old.dtype if old.is_floating_point() else None)

    if isinstance(inputs, Tensor):
        return like(shifted, inputs)
    if isinstance(inputs, dict) and isinstance(shifted, Mapping) and set(shifted) == set(inputs):
        return {name: like(shifted[name], old) for name, old in inputs.items()}
    if isinstance(inputs, tuple) and isinstance(shifted, tuple | list) and len(shifted) == len(inputs):
        return tuple(map(like, shifted, inputs))
    raise InputError(
        f"shifts[{number}] returned a {type(shifted).__name__}. It must return a {type(inputs).__name__} with the "
        f"same {len(inputs)} entries as it was given."
    )
