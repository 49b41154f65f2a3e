"""The forward and backward pass of a training step, made fast on a GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from privtune.models.backward import backward

_WARM_UP = 2  # plain calls before a recording, in which CUDA's libraries set themselves up


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 on a GPU that has it, which needs no loss scaling. Anywhere else it changes nothing."""
    enabled = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.autocast("cuda", torch.bfloat16, enabled, cache_enabled=False)


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    gradients: list[Tensor | None]


class Gradients:
    """Calls `function`, whose first result is a loss, and leaves that loss's gradients in `parameters`.

    A small network keeps a GPU waiting for Python. So there the pass is recorded as a CUDA graph, once for each
    length of input, and replayed. `function` must then do the same steps every time, and its results last only
    until the next call.
    """

    def __init__(self, function: Callable[..., Tensor | tuple[Tensor, ...]], parameters: Iterable[Tensor]) -> None:
        self._function, self._parameters = function, list(parameters)
        self._recordings: dict[int, _Recording] = {}
        self._calls = 0

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if not inputs[0].is_cuda:
            return self._compute(*inputs)
        with torch.cuda.device(inputs[0].device):
            rows, self._calls = len(inputs[0]), self._calls + 1
            if rows not in self._recordings:
                return self._rehearse(inputs)
            recording = self._recordings[rows]
            for slot, values in zip(recording.inputs, inputs, strict=True):
                slot.copy_(values)
            recording.graph.replay()
            for parameter, gradient in zip(self._parameters, recording.gradients, strict=True):
                parameter.grad = gradient
            return recording.outputs

    def _compute(self, *inputs: Tensor) -> list[Tensor]:
        for parameter in self._parameters:
            parameter.grad = None
        results = self._function(*inputs)
        outputs = [results] if isinstance(results, Tensor) else results
        backward(outputs[0], self._parameters)
        return [output.detach() for output in outputs]

    def _rehearse(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        """A plain call. Once warm, it is recorded too, which computes nothing."""
        outputs = self._compute(*inputs)
        if self._calls >= _WARM_UP:
            gradients = [parameter.grad for parameter in self._parameters]
            graph, slots = torch.cuda.CUDAGraph(), [values.clone() for values in inputs]
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                recorded = self._compute(*slots)
            self._recordings[len(slots[0])] = _Recording(graph, slots, recorded, [p.grad for p in self._parameters])
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
        return outputs
