"""The key parameters: the part of a model that a search may change, as one flat vector."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from privtune.errors import InputError
from privtune.feedback.program import execution_order
from privtune.inputs import tensors

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class KeyParameters:
    """Selects parameters of `model`: "last" (its last layer), "norm" (its normalisation layers), or names.

    A name may be a parameter's, a module's or a glob. The model is copied, so `model` itself never changes.
    `layers` maps each chosen tensor's name to its slice of the vector.
    """

    def __init__(self, model: nn.Module, select: str | Sequence[str] = "last") -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model = _copied(model).eval()
        selectors = [select] if isinstance(select, str) else list(select)
        if not selectors:
            raise InputError("No key parameters were selected. Use 'last', 'norm', or a list of names or globs.")
        chosen = {id(parameter) for selector in selectors for parameter in _select(self.model, selector)}
        self.layers: dict[str, slice] = {}
        self.size = 0
        for name, parameter in self.model.named_parameters():
            if id(parameter) in chosen:
                self.layers[name] = slice(self.size, self.size + parameter.numel())
                self.size += parameter.numel()
        if len({p.dtype for p in self.parameters()}) > 1 or not self.parameters()[0].is_floating_point():
            raise InputError("Key parameters must share one floating-point type. Select fewer, or call model.float().")

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"KeyParameters({self.size:,} values in {len(self.layers)} tensor(s))"

    def parameters(self, model: nn.Module | None = None) -> list[nn.Parameter]:
        """The chosen tensors of the model, or of a copy of it."""
        named = dict((self.model if model is None else model).named_parameters())
        return [named[name] for name in self.layers]

    def vector(self, model: nn.Module | None = None) -> Tensor:
        """The chosen values of the model, or of a copy of it, as a new tensor [d]."""
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters(model)])

    def apply(self, theta: Any) -> nn.Module:
        """A new module in eval mode, with `theta` as its key parameters."""
        theta = torch.as_tensor(theta)
        if theta.shape != (self.size,):
            raise InputError(f"theta must have shape [{self.size}] for these key parameters, not {list(theta.shape)}.")
        model = copy.deepcopy(self.model)
        with torch.no_grad():
            for parameter, part in zip(self.parameters(model), self.layers.values(), strict=True):
                parameter.copy_(theta[part].reshape(parameter.shape))
        return model


def _copied(model: nn.Module) -> nn.Module:
    """A deep copy. Pruning and weight_norm leave computed tensors on a module, which deepcopy alone refuses."""
    kept = (tensor for module in model.modules() for tensor in tensors(vars(module)))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf})


def _select(model: nn.Module, selector: str) -> list[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    if selector == "last":
        found = _last_layer(model)
    elif selector == "norm":
        found = [p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()]
    else:
        found = [p for name, p in named.items() if fnmatchcase(name, selector) or fnmatchcase(name, f"{selector}.*")]
    if not found:
        names = list(named) if len(named) <= 8 else [*list(named)[:4], "...", *list(named)[-4:]]
        raise InputError(
            f"The selector '{selector}' matches no parameter. Use 'last', 'norm', or names or globs from "
            f"model.named_parameters(): {', '.join(names) or 'this model has none'}."
        )
    return found


def _last_layer(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of the layer that runs last, which need not be the one that was declared last."""
    names = execution_order(model) or [name for name, _ in model.named_parameters()]
    if not names:
        return []
    # A parametrised layer, as under weight_norm, keeps its weight in a submodule.
    owner = names[-1].rpartition(".")[0].partition("parametrizations")[0].rstrip(".")
    layer = dict(model.named_modules(remove_duplicate=False))[owner]
    return list(layer.parameters(recurse=hasattr(layer, "parametrizations")))
