"""Read inputs and labels alike from tensors, arrays and Datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from privtune.errors import InputError


class Rows:
    """Inputs with their labels. A Dataset's inputs are read when asked for, never all held at once.

    Floating-point inputs are given out as `dtype`, because NumPy's float64 would not pass a float32 model.
    """

    def __init__(self, x: Any, y: Any = None, *, labelled: bool = True, dtype: torch.dtype | None = None) -> None:
        self._dtype = dtype
        if isinstance(x, IterableDataset):
            raise InputError("An IterableDataset cannot be read by row. Pass tensors or a map-style Dataset.")
        self._x: Any = x if isinstance(x, Dataset) else as_tensor(x, "inputs")
        if len(self) == 0:
            raise InputError("The inputs have no rows. Pass at least one.")
        if y is None and labelled:
            if isinstance(self._x, Tensor) or not isinstance(self._x[0], tuple | list):
                raise InputError("Labels are missing. Pass y, or a Dataset of (input, label) pairs.")
            y = torch.stack([torch.as_tensor(self._x[i][1]) for i in range(len(self))])
        self.y = torch.zeros(len(self)) if y is None else self.column(y, "labels")

    def __len__(self) -> int:
        return len(self._x)

    def column(self, values: Any, what: str) -> Tensor:
        """`values` as a tensor, checked to hold one entry a row."""
        column = as_tensor(values, what)
        if len(column) != len(self):
            raise InputError(f"There are {len(self)} rows of inputs but {len(column)} {what}. Give one for each row.")
        return column

    def inputs(self, index: slice | Tensor) -> Tensor:
        if isinstance(self._x, Tensor):
            batch = self._x[index]
        else:
            numbers: Sequence[int] = range(len(self))[index] if isinstance(index, slice) else index.tolist()
            items = (self._x[i] for i in numbers)
            batch = torch.stack([torch.as_tensor(i[0] if isinstance(i, tuple | list) else i) for i in items])
        return batch.to(self._dtype) if self._dtype and batch.is_floating_point() else batch

    def to(self, device: torch.device) -> "Rows":
        """The same rows, with whatever is held in memory moved to `device`."""
        x = self._x.to(device) if isinstance(self._x, Tensor) else self._x
        return Rows(x, self.y.to(device), dtype=self._dtype)


def as_tensor(values: Any, what: str) -> Tensor:
    """A tensor of at least one dimension from a tensor, array, list, Series or DataFrame."""
    if not isinstance(values, Tensor):
        try:
            values = torch.from_numpy(np.array(values))
        except (TypeError, ValueError):
            raise InputError(
                f"The {what} must be numbers in a tensor, array or list. Encode text as integers first."
            ) from None
    if values.ndim == 0:
        raise InputError(f"The {what} must be a sequence, not a single number.")
    return values.detach()


def batches(rows: int, size: int) -> list[slice]:
    """Consecutive batches of `size`. A last row on its own has no variance, so it joins the batch before."""
    starts = list(range(0, rows, size))
    if size > 1 and len(starts) > 1 and rows - starts[-1] == 1:
        starts.pop()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], rows], strict=True)]
