"""Many batches of statistics in one pass. One at a time, they keep a GPU waiting for Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from privtune.feedback.batch_statistics import batch_norms
from privtune.inputs import Batch, call, length, main_output, mapped
from privtune.rows import batches

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_TOLERANCE = 0.01  # of what pooling two batches' statistics does to the outputs


def can_join(model: nn.Module, probe: Batch) -> bool:
    """Whether `normalise_apart`, which this may do to `model`, gives the halves of `probe` their own outputs.

    It does not where rows meet in another way too, or where a layer sees them in another order.
    """
    half = length(probe) // 2
    if half < 2 or any(type(layer) not in _PLAIN for layer in batch_norms(model).values()):
        return False

    def outputs(start: int, stop: int) -> Tensor:
        with _unrounded():
            return main_output(call(model, mapped(lambda tensor: tensor[start:stop].clone(), probe))).float()

    apart, pooled = torch.cat([outputs(0, half), outputs(half, 2 * half)]), outputs(0, 2 * half)
    normalise_apart(model, half)
    return bool((outputs(0, 2 * half) - apart).norm() < _TOLERANCE * (pooled - apart).norm())


def normalise_apart(model: nn.Module, size: int) -> None:
    """Make `model` normalise each `size` rows by their own statistics. Any other number of rows is one batch."""
    for layer in batch_norms(model).values():
        layer.forward = partial(_normalise, layer, size)  # type: ignore[method-assign]


def joined(rows: int, size: int, most: int) -> list[slice]:
    """`batches(rows, size)`, joined into chunks of up to `most` rows. A last batch of another length stays alone."""
    last = batches(rows, size)[-1]
    even, step = rows if rows % size == 0 else last.start, max(1, most // size) * size
    return [slice(start, min(start + step, even)) for start in range(0, even, step)] + [last] * (even < rows)


@contextmanager
def _unrounded() -> Iterator[None]:
    """Without TF32 convolutions or half precision, whose rounding would pass the tolerance."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        convolutions.fp32_precision = before


def _normalise(layer: _BatchNorm, size: int, x: Tensor) -> Tensor:
    values = x.movedim(1, -1).unflatten(0, (-1, len(x) if len(x) % size else size))  # [batches, rows, ..., channels]
    # Over the rows first, since a GPU sums slowly into few numbers. A variance might not fit in half precision.
    deviation, mean = torch.std_mean(values, dim=1, correction=0, keepdim=True)
    exact, places = torch.promote_types(x.dtype, torch.float32), list(range(1, values.ndim - 1))
    between, mean = torch.var_mean(mean.to(exact), dim=places, correction=0, keepdim=True)
    scale = (deviation.to(exact).square().mean(places, keepdim=True) + between + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shift = -mean * scale if layer.bias is None else torch.addcmul(layer.bias, mean, scale, value=-1)
    return torch.addcmul(shift.to(x.dtype), values, scale.to(x.dtype)).flatten(0, 1).movedim(-1, 1)
