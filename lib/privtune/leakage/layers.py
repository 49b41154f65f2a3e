"""Read a model's embeddings at one of its layers, by a hook, so that its own forward pass decides what they are."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from privtune.checks import whole
from privtune.errors import InputError
from privtune.inputs import Batch, call, explained, length, main_output, on_device, tensors
from privtune.rows import as_rows, batches


class Guarded(nn.Module):
    """A `layer` with a `filter` on its input or its output."""

    def __init__(self, layer: nn.Module, filter: nn.Module, at: str) -> None:
        super().__init__()
        self.layer, self.filter, self.at = layer, filter, at

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.at == "input":
            return self.layer(self._filtered(x), *args, **kwargs)
        return self._filtered(self.layer(x, *args, **kwargs))

    def _filtered(self, x: Tensor) -> Tensor:
        return self.filter(x.flatten(1)).reshape(x.shape)


@torch.no_grad()
def embed(
    model: nn.Module,
    x: Any,
    layer: str | None = None,
    *,
    at: str | None = None,
    pool: str | None = None,
    batch_size: int = 200,
) -> Tensor:
    """The embeddings [rows, width] of `x` in eval mode: what enters the last layer, or leaves the one named.

    at: "input" or "output" of that layer.
    pool: "mean" over tokens or pixels, or the "first" token. By default all values are laid side by side.
    """
    if pool not in (None, "mean", "first"):
        raise InputError(f"pool must be 'mean', 'first' or None, not {pool!r}.")
    with evaluating(model):
        rows, parts = as_rows(x, None, model, labelled=False), []
        name, at = located(model, rows.inputs(slice(2)), layer, at)
        every = batches(len(rows), whole("batch_size", batch_size))
        for part in tqdm(every, desc="embedding", unit="batch", delay=20, mininterval=5, leave=False, position=0):
            batch = rows.inputs(part)
            parts.append(_pooled(tapped(model, batch, [(name, at)])[0], pool, batch).cpu())
    if len({part.shape[1] for part in parts}) > 1:
        raise InputError("The embeddings differ in width from batch to batch. Pass pool='mean' or pool='first'.")
    found = torch.cat(parts)
    return found.to(torch.promote_types(found.dtype, torch.float32))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each module is in the mode that it had."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"Hooks need a torch.nn.Module in Python, not a {type(model).__name__}. Pass the original.")
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def located(model: nn.Module, batch: Batch, layer: str | None, at: str | None) -> tuple[str, str]:
    """The name of a layer of `model`, and which side of it is meant."""
    if at not in (None, "input", "output"):
        raise InputError(f"at must be 'input' or 'output', not {at!r}.")
    if layer is None:
        return last_layer(model, batch), at or "input"
    if layer not in (names := [name for name, _ in model.named_modules(remove_duplicate=False)]):
        near = get_close_matches(str(layer), names) or names[-6:]
        raise InputError(f"The model has no layer {layer!r}. Use a name from model.named_modules(), such as {near}.")
    return layer, at or "output"


@torch.no_grad()
def last_layer(model: nn.Module, batch: Batch) -> str:
    """The layer with parameters that gives the model's output or, if more is done to that, the last to run."""
    ran: list[tuple[str, Any]] = []
    with ExitStack() as hooks, explained(batch):
        for name, module in model.named_modules():
            own = not any(child for child, _ in module.named_children() if child != "parametrizations")
            if own and "parametrizations" not in name and any(True for _ in module.parameters()):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out, n=name: ran.append((n, out))))
        first = next(tensors(output := _run(model, batch)), None)
    if not ran:
        raise InputError("No layer with parameters ran. Name a layer with layer=.")
    final = output["logits"] if isinstance(output, Mapping) and "logits" in output else first
    return next((name for name, out in ran if out is final), ran[-1][0])


def tapped(model: nn.Module, batch: Batch, places: list[tuple[str, str]]) -> list[Tensor]:
    """Run `model`, and return what passed at each (layer, side). At a defended place, that is what its filter gave."""
    seen: list[list[Tensor]] = [[] for _ in places]
    with ExitStack() as hooks, explained(batch):
        for (name, at), kept in zip(places, seen, strict=True):
            module = model.get_submodule(name)
            if isinstance(module, Guarded) and module.at == at:
                module, at = module.filter, "output"
            hooks.enter_context(_tap(module, at, kept))
        _run(model, batch)
    for (name, at), kept in zip(places, seen, strict=True):
        if len(kept) != 1:
            raise InputError(f"Layer '{name}' ran {len(kept)} times in one pass. Name one that runs once.")
        if kept[0].shape[:1] != (length(batch),):
            raise InputError(
                f"For {length(batch)} rows, the {at} of '{name}' has shape {list(kept[0].shape)}. Name a layer "
                "that has the rows along its first axis."
            )
    return [kept[0] for kept in seen]


def _tap(module: nn.Module, at: str, kept: list[Tensor]) -> Any:
    """Tensors are copied as they pass, because a later step may change them in place."""
    if at == "output":
        return module.register_forward_hook(lambda _, __, output: kept.append(main_output(output).clone()))
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: kept.append(next(tensors((args, kwargs))).clone()), with_kwargs=True
    )


def _run(model: nn.Module, batch: Batch) -> Any:
    device = next(model.parameters(), next(tensors(batch))).device
    return call(model, on_device(batch, device, copy=True))


def _pooled(values: Tensor, pool: str | None, batch: Batch) -> Tensor:
    """Three axes are [rows, tokens, width], and more are [rows, channels, ...]."""
    if pool is None or values.ndim < 3:
        return values.reshape(len(values), -1)
    if values.ndim > 3:
        if pool == "first":
            raise InputError(f"pool='first' takes a token, but this layer has shape {list(values.shape)}. Use 'mean'.")
        return values.flatten(2).mean(dim=2)
    mask = batch.get("attention_mask") if isinstance(batch, dict) else None
    mask = mask.to(values) if mask is not None and mask.shape == values.shape[:2] else values.new_ones(values.shape[:2])
    if pool == "first":
        return values[torch.arange(len(values)), mask.argmax(dim=1)]
    return (values * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
