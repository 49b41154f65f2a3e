"""Inputs with their labels, read alike from tensors, tables, dicts, Datasets and DataLoaders."""

import copy
import warnings
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from privtune.columns import as_tensor, coded
from privtune.errors import InputError
from privtune.inputs import Batch, mapped, on_device, tensors
from privtune.sources import Fetched, Stored, opened

__all__ = ["Rows", "as_rows", "as_tensor", "batches"]


class Rows:
    """Inputs for `model`, with their labels. A Dataset's inputs are read when asked for, never all held at once.

    `y` is the labels or the name of their column. If they are text, `classes` names their numbers, and
    `numbered_from_data` says whether that order came from sorting the names that occur.
    Floating-point inputs are given out as `dtype`, the model's by default, because NumPy's float64 would not pass
    a float32 model. With `hold`, later changes to `x` and `y` do not matter or, in a Dataset, get a warning.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        labelled: bool = True,
        dtype: torch.dtype | None = None,
        model: nn.Module | None = None,
        hold: bool = False,
    ) -> None:
        if dtype is None and model is not None:
            dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        self._dtype, self._hold, self._whole_as_floats = dtype, hold, False
        self._index = x.index if isinstance(x, pd.DataFrame) else None
        self._source, own_labels = opened(x, y if isinstance(y, str) else None, model)
        if len(self) == 0:
            raise InputError("The inputs have no rows. Pass at least one.")
        self.y, self.classes, self.numbered_from_data = torch.zeros(len(self)), None, False
        if isinstance(y, str) or (y is None and labelled):
            if (y := own_labels()) is None:
                raise InputError(
                    "Labels are missing. Pass y, the name of their column, or a Dataset of (input, label) pairs."
                )
            self.y, self.classes, self.numbered_from_data = coded(y, "labels", model)
        elif y is not None:
            labels, self.classes, self.numbered_from_data = coded(y, "labels", model)
            self.y = self._aligned(labels, y, "labels")
        if hold:
            self._keep()
        if model is not None and not model.training:
            self._whole_as_floats = _needs_floats(model, self.inputs(slice(2)))

    def __len__(self) -> int:
        return len(self._source)

    def column(self, values: Any, what: str) -> Tensor:
        """`values` as a new tensor of one entry a row. Text is numbered."""
        if isinstance(values, str):
            raise InputError(f"The {what} must be one for each row, not a name. Pass the column: x[{values!r}].")
        return self._aligned(coded(values, what)[0], values, what).clone()

    def inputs(self, index: slice | Tensor) -> Any:
        """A batch for `privtune.inputs.call`."""
        batch = mapped(self._typed, self._source.read(index))
        if self._hold and isinstance(self._source, Fetched):
            _warn_of_infinity(batch)
        return batch

    def subset(self, index: Tensor) -> "Rows":
        rows = copy.copy(self)
        rows._source, rows.y, rows._index = self._source.subset(index), self.y[index], None
        return rows

    def to(self, device: torch.device) -> "Rows":
        """The same rows, with whatever is held in memory on_device to `device`."""
        rows = copy.copy(self)
        rows.y = self.y.to(device)
        if isinstance(self._source, Stored):
            rows._source = Stored(on_device(self._source.batch, device))
        return rows

    def check_classes(self, outputs: Tensor) -> None:
        """Text can be numbered only if it names as many classes as the model's `outputs` [rows, ...] tell apart."""
        count = max(outputs.shape[-1], 2) if outputs.ndim > 1 else 2
        if self.classes is not None and len(self.classes) != count:
            raise InputError(
                f"The labels name {len(self.classes)} classes, but the model has {count}. Pass "
                "pandas.Categorical(y, categories=[...]) with all its classes in their order, or class numbers."
            )

    def _keep(self) -> None:
        self.y = self.y.clone()
        if isinstance(self._source, Fetched):
            self._source = self._source.watched()
        else:
            self._source = Stored(mapped(torch.clone, self._source.batch))
            _warn_of_infinity(mapped(self._typed, self._source.batch))

    def _typed(self, tensor: Tensor) -> Tensor:
        return (
            tensor.to(self._dtype) if self._dtype and (tensor.is_floating_point() or self._whole_as_floats) else tensor
        )

    def _aligned(self, column: Tensor, given: Any, what: str) -> Tensor:
        """A column that was given apart from the inputs, in the order of the rows."""
        if isinstance(self._source, Fetched) and len(column) == len(self._source.dataset):
            return column[list(self._source.order)]
        if len(column) != len(self):
            raise InputError(f"There are {len(self)} rows of inputs but {len(column)} {what}. Give one for each row.")
        if self._index is not None and isinstance(given, pd.Series | pd.DataFrame):
            reordered = not self._index.equals(given.index) and set(self._index) == set(given.index)
            if reordered:
                warnings.warn(
                    f"The {what} have the index of the inputs in another order, but are paired by position. "
                    "Pass .loc[x.index] of them to pair by index, or .to_numpy() to keep the order.",
                    stacklevel=2,
                )
        return column


def as_rows(x: Any, y: Any, model: nn.Module, *, labelled: bool = True) -> Rows:
    return x if isinstance(x, Rows) else Rows(x, y, labelled=labelled, model=model)


@torch.no_grad()
def _needs_floats(model: nn.Module, batch: Batch) -> bool:
    """Whether a table of whole numbers is features, as it is unless the model takes it as tokens."""
    if not isinstance(batch, Tensor) or batch.ndim != 2 or batch.is_floating_point():
        return False
    try:
        model(torch.ones_like(batch, device=next(model.parameters()).device))
    except RuntimeError:
        return not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    except Exception:  # no matter of types, so it is explained when the model is run
        return False
    return False


def _warn_of_infinity(batch: Batch) -> None:
    # The sum is the quick way to rule one out.
    if any(t.is_floating_point() and not t.sum().isfinite() and t.isinf().any() for t in tensors(batch)):
        warnings.warn(
            "The inputs hold infinity, so those rows' outputs may mean nothing. Remove them, or clip the values.",
            stacklevel=2,
        )


def batches(rows: int, size: int) -> list[slice]:
    """Consecutive batches of `size`. A last row on its own has no variance, so it joins the batch before."""
    starts = list(range(0, rows, size))
    if size > 1 and len(starts) > 1 and rows - starts[-1] == 1:
        starts.pop()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], rows], strict=True)]
