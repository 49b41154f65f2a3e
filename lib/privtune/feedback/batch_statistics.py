"""Test-time batch normalisation: statistics from the batch in hand, and from a whole set for deployment."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from privtune.errors import InputError
from privtune.rows import Rows, batches


def use_batch_statistics(model: nn.Module) -> nn.Module:
    """Make `model` normalise by each batch's own statistics, in eval mode too. It is changed in place."""
    layers = _batch_norms(model)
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

    measured = _batch_norms(measuring)
    for layer in measured.values():
        layer.register_forward_pre_hook(add)
    for part in batches(len(rows), batch_size):
        measuring(rows.inputs(part).to(device, copy=True))
    for name, layer in _batch_norms(model).items():
        if measured[name] in sums and layer.running_mean is not None and layer.running_var is not None:
            count, total, squares = sums[measured[name]]
            layer.running_mean.copy_(total / count)
            layer.running_var.copy_((squares / count - (total / count) ** 2).clamp(min=0))


def _batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
