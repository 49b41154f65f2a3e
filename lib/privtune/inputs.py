"""A batch of a model's inputs, which is a tensor, a tuple or a dict, and how a model is called with one."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from privtune.devices import is_out_of_memory
from privtune.errors import InputError, PrivtuneError

Batch = Tensor | tuple[Any, ...] | dict[str, Any]


def call(model: nn.Module, batch: Batch) -> Any:
    """A tuple is the model's arguments, and a dict its keywords. A model that takes neither gets the batch whole."""
    if isinstance(batch, tuple) and takes(model, len(batch)):
        return model(*batch)
    if isinstance(batch, dict):
        names, any_name = keywords(model)
        if any_name or names & batch.keys():
            return model(**batch)
    return model(batch)


def takes(model: nn.Module | None, count: int) -> bool:
    """Whether the model can be called with so many positional arguments."""
    try:
        _signature(model).bind(*range(count))
    except TypeError:
        return False
    return True


def keywords(model: nn.Module | None) -> tuple[set[str], bool]:
    """The names of the model's arguments, and whether it takes any other name too."""
    parameters = _signature(model).parameters.values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _signature(model: nn.Module | None) -> inspect.Signature:
    if model is None:
        return inspect.signature(lambda x: x)
    if isinstance(model, torch.jit.ScriptModule):
        forward: Any = model.forward
        kind, arguments = inspect.Parameter.POSITIONAL_OR_KEYWORD, forward.schema.arguments[1:]
        return inspect.Signature([inspect.Parameter(each.name, kind, default=None) for each in arguments])
    return inspect.signature(model.forward)


def mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with every tensor in it changed."""
    return change(value) if isinstance(value, Tensor) else tree_map_only(Tensor, change, value)


def on_device(batch: Batch, device: torch.device, *, copy: bool = False) -> Any:
    return mapped(lambda tensor: tensor.to(device, copy=copy), batch)


def tensors(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def length(batch: Batch) -> int:
    return len(next(tensors(batch)))


def main_output(output: Any) -> Tensor:
    """The tensor to score: the output itself, its "logits", or the first of several."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif hasattr(output, "logits"):
        output = output.logits
    elif (isinstance(output, tuple | list) and output) or hasattr(output, "to_tuple"):
        output = output[0]
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}. Wrap it in a module that returns a tensor, "
            "a tuple that starts with one, or a dict with 'logits'."
        )
    return output


@contextmanager
def explained(batch: Batch) -> Iterator[None]:
    """Turn what a model raises on `batch` into an InputError that describes the batch."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, PrivtuneError) or is_out_of_memory(error):
            raise
        given = tree_map_only(Tensor, lambda t: f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}", batch)
        raise InputError(
            f"The model failed on inputs such as {given}, with {type(error).__name__}: {str(error).strip()}\n"
            "Give it inputs of the shape, type and names that its forward takes, with rows along the first axis."
        ) from error
