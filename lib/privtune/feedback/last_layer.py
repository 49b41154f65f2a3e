"""The quick way through a last linear layer: all candidates in one matrix product, and accuracy without an argmax."""

import numpy as np
import torch
from torch import Tensor, nn


class StackedLinear:
    """`layer` for many candidates at once. `slices` says where a candidate holds each key tensor, by its id."""

    def __init__(self, layer: nn.Linear, slices: dict[int, slice]) -> None:
        self._width, self._has_bias = layer.out_features, layer.bias is not None
        # The tensors that are not keys are put after each candidate. `_order` then picks out, class by class,
        # the weights and the bias.
        fixed, places, size = [], [], max(part.stop for part in slices.values())
        for tensor in [layer.weight, layer.bias] if self._has_bias else [layer.weight]:
            if (part := slices.get(id(tensor))) is None:
                fixed.append(tensor.detach().flatten())
                part = slice(size, size := size + tensor.numel())
            places.append(torch.arange(part.start, part.stop, device=tensor.device).view(self._width, -1))
        self._order, self._fixed = torch.cat(places, dim=1).flatten(), torch.cat(fixed) if fixed else None

    def columns(self, features: list[Tensor]) -> Tensor:
        """The layer's inputs with a column a row, as the product likes them, and a line of ones for the bias."""
        joined = torch.cat([part.T for part in features], dim=1)
        return torch.cat([joined, torch.ones_like(joined[:1])]) if self._has_bias else joined.contiguous()

    def __call__(self, candidates: Tensor, columns: Tensor) -> Tensor:
        """Outputs [candidates, rows, classes], which lie class by class in memory."""
        count = candidates.shape[0]
        if self._fixed is not None:
            candidates = torch.cat([candidates, self._fixed.expand(count, -1)], dim=1)
        weights = candidates.index_select(1, self._order).view(count * self._width, -1)
        return torch.mm(weights, columns).view(count, self._width, -1).transpose(1, 2)


class QuickCount:
    """Counts the rows that each candidate gets right, from outputs on the CPU that lie class by class in memory.

    NumPy compares whole runs of rows with vector instructions, where an argmax goes row by row.
    """

    def __init__(self, labels: Tensor) -> None:
        self._labels = labels.cpu().numpy()
        self._ones = self._labels.astype(bool)
        self._own = self._labels * len(labels) + np.arange(len(labels))  # each row's output for its label

    def __call__(self, outputs: Tensor, threshold: float) -> list[int] | None:
        """From outputs [candidates, rows, classes]. None where this way does not apply."""
        if not outputs.is_cpu or outputs.dtype is not torch.float32 or outputs.stride(1) != 1:
            return None
        by_class = outputs.numpy().transpose(0, 2, 1)
        count, classes, rows = by_class.shape
        if classes <= 2:
            right = (by_class[:, -1] > (threshold if classes == 1 else by_class[:, 0])) == self._ones
        else:
            highest = by_class == by_class.max(axis=1, keepdims=True)
            if np.count_nonzero(highest) != count * rows:  # a tie, which argmax gives to the first
                return None
            right = highest.reshape(count, -1).take(self._own, axis=1)
        return [int(np.count_nonzero(each)) for each in right]
