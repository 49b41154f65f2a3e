"""Tell whether a model gives probabilities or logits, from its last operations and not from any rows' values."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from privtune.inputs import Batch, call, main_output, mapped

_SQUASHING = ("Sigmoid", "Softmax", "Hardsigmoid")
_WRITTEN_OUT = (["Exp", "LogSoftmax"], ["Exp", "LogSigmoid"], ["Mul", "Reciprocal", "Add", "Exp"])
# After one of those, these leave a probability a probability.
_KEEPING = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Index", "Unbind", "T"}
_KEEPING |= {"Permute", "Transpose", "Alias", "Clone", "ToCopy", "Clamp", "Cat", "Stack", "Mean", "Rsub"}


def gives_probabilities(model: nn.Module, batch: Batch, seen: Tensor) -> bool:
    """Whether the output comes from a sigmoid or a softmax. Outputs already `seen` can only save the looking."""
    if ((seen < 0) | (seen > 1)).any():
        return False
    with torch.inference_mode(False), torch.enable_grad():
        scratch = copy.deepcopy(model)
        for parameter in scratch.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return _squashed(main_output(call(scratch, mapped(torch.clone, batch))).grad_fn)


def _squashed(step: Any) -> bool:
    if _name(step) in _SQUASHING or any(_ends_with(step, names) for names in _WRITTEN_OUT):
        return True
    return _name(step) in _KEEPING and all(map(_squashed, _before(step)))


def _ends_with(step: Any, names: list[str]) -> bool:
    return not names or (_name(step) == names[0] and all(_ends_with(each, names[1:]) for each in _before(step)))


def _name(step: Any) -> str:
    return type(step).__name__.partition("Backward")[0]


def _before(step: Any) -> list[Any]:
    return [each for each, _ in step.next_functions if each is not None]


def as_logits(outputs: Tensor) -> Tensor:
    """Finite logits for probabilities [..., classes]. A single one is the probability of class 1."""
    if outputs.shape[-1] == 1:
        return outputs.logit(torch.finfo(outputs.dtype).eps)
    return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
