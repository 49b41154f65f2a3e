"""Fit a user's own module to what the defences expect."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from privtune.errors import InputError
from privtune.leakage.layers import Guarded, last_layer, tapped
from privtune.rows import Rows

_RIDGE = 1e-6  # of the mean variance, so that rounding in an erased direction is not magnified


class AsNetwork(nn.Module):
    """`model` with the parts of a `Network` that ARL and Siamese train. Its "images" are numbers of `rows`."""

    def __init__(self, model: nn.Module, rows: Rows, place: tuple[str, str]) -> None:
        super().__init__()
        self.model, self._read = model, lambda index: rows.inputs(index)  # a function, so that copies share the rows
        self._places = [place, (last_layer(model, rows.inputs(slice(2))), "output")]
        with torch.enable_grad():
            embeddings, logits = tapped(model, rows.inputs(slice(2)), self._places)
        if not embeddings.requires_grad:
            raise InputError("Every parameter before the embedding is frozen. Call requires_grad_() on some.")
        if logits.ndim != 2:
            raise InputError(f"The last layer gives shape {list(logits.shape)}, and this defence trains a classifier.")
        self.classes = max(logits.shape[1], 2)
        rows.check_classes(logits)

    @torch.no_grad()
    def embed(self, index: Tensor) -> Tensor:
        return tapped(self.model, self._read(index), self._places[:1])[0].flatten(1)

    def augmented(self, index: Tensor) -> Tensor:
        embeddings, self._logits = tapped(self.model, self._read(index), self._places)
        return embeddings.flatten(1).float()

    def head(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The logits of the pass that gave `embeddings`."""
        logits = vars(self).pop("_logits")
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def decoder(filtered: Tensor, original: Tensor) -> nn.Linear:
    """The least-squares guess at the `original` embeddings, so that the layers after a filter need no retraining.

    It reads only what the filter released, so it can add no leak.
    """
    x, y = filtered.double(), original.double()
    centred = x - x.mean(dim=0)
    gram = centred.T @ centred
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-30)
    weight = torch.linalg.solve(gram, centred.T @ y).T
    layer = nn.Linear(x.shape[1], y.shape[1])
    layer.load_state_dict({"weight": weight, "bias": y.mean(dim=0) - weight @ x.mean(dim=0)})
    return layer


def guarded(model: nn.Module, place: tuple[str, str], module: nn.Module) -> nn.Module:
    """`model`, changed in place to pass what is at `place` through `module`."""
    name, at = place
    like: Any = next(model.parameters())
    guard = Guarded(model.get_submodule(name), module.to(like.device, like.dtype), at)
    if not name:
        return guard.eval()
    model.set_submodule(name, guard)
    return model.eval()
