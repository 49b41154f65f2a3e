"""Test-time batch normalisation: statistics from the batch in hand, and from a whole set for deployment."""

import copy
import math
import warnings

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from privtune.errors import InputError
from privtune.inputs import call, on_device
from privtune.rows import Rows, batches


def use_batch_statistics(model: nn.Module) -> nn.Module:
    """Make `model` normalise by each batch's own statistics, in eval mode too. It is changed in place."""
    layers = batch_norms(model)
    if not layers:
        raise InputError("The model has no batch-normalisation layer to use batch statistics. Leave batch_stats out.")
    for layer in layers.values():
        layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
    return model


@torch.no_grad()
def write_statistics(model: nn.Module, rows: Rows, batch_size: int, device: torch.device) -> None:
    """Set the running statistics of `model` to those of all `rows`, passed through it in batches."""
    measuring = use_batch_statistics(copy.deepcopy(model)).to(device)
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        variance, mean = torch.var_mean(x, dim=[0, *range(2, x.ndim)], correction=0)
        variance, mean, count = variance.cpu().double(), mean.cpu().double(), x.numel() // x.shape[1]
        sums[layer] = sums.get(layer, 0) + count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    measured = batch_norms(measuring)
    for layer in measured.values():
        layer.register_forward_pre_hook(add)
    for part in batches(len(rows), batch_size):
        call(measuring, on_device(rows.inputs(part), device, copy=True))
    for name, layer in batch_norms(model).items():
        if measured[name] in sums and layer.running_mean is not None and layer.running_var is not None:
            count, total, squares = sums[measured[name]]
            layer.running_mean.copy_(total / count)
            layer.running_var.copy_((squares / count - (total / count) ** 2).clamp(min=0))


def warn_if_sorted(labels: Tensor, batch_size: int) -> None:
    """A batch of one class is normalised to look like any other, so its statistics erase what tells it apart."""
    if labels.numel() != len(labels) or (labels != labels.long()).any():
        return
    classes = labels.flatten().long()

    def pairs(parts: list[slice]) -> tuple[int, int]:
        """How many pairs of rows within the parts share a class, and how many there are."""
        counts = [classes[part].unique(return_counts=True)[1].tolist() for part in parts]
        return sum(math.comb(n, 2) for each in counts for n in each), sum(math.comb(sum(each), 2) for each in counts)

    (alike, within), (alike_anywhere, anywhere) = pairs(batches(len(classes), batch_size)), pairs([slice(None)])
    if alike_anywhere < anywhere:
        # The intraclass correlation: 1 for pure batches, and 0 give or take at most 1 / sqrt(within) for shuffled rows.
        chance = alike_anywhere / anywhere
        if (alike / within - chance) / (1 - chance) > max(0.1, 5 / math.sqrt(within)):
            warnings.warn(
                "The rows seem sorted by class, so each batch's statistics erase what tells its class apart. "
                "Shuffle the rows, or leave batch_stats out.",
                stacklevel=2,
            )


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
