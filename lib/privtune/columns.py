"""Turn what people hold (arrays, lists, DataFrames, columns of text) into tensors."""

from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from privtune.errors import InputError


def as_tensor(values: Any, what: str) -> Tensor:
    """A tensor of at least one dimension from a tensor, array, list, Series or DataFrame."""
    if isinstance(values, pd.DataFrame | pd.Series):
        values = _numbers(pd.DataFrame(values), what).reshape(values.shape)
    if not isinstance(values, Tensor):
        try:
            of_tensors = isinstance(values, list | tuple) and values and isinstance(values[0], Tensor)
            values = torch.stack(list(values)) if of_tensors else torch.from_numpy(np.array(values))
        except (RuntimeError, TypeError, ValueError):
            if holds_numbers(values) and isinstance(values, list | tuple) and np.ndim(values[0]):
                raise InputError(
                    f"The rows of the {what} differ in shape. Pad them to one length (padding='max_length' for a "
                    "tokenizer), or pass a DataLoader whose collate_fn pads them."
                ) from None
            raise InputError(
                f"The {what} must be numbers in a tensor, array or list. Tokenise or encode text first, "
                "and fill in missing values."
            ) from None
    if values.ndim == 0:
        raise InputError(f"The {what} must be a sequence, not a single number.")
    return values.detach()


def _numbers(table: pd.DataFrame, what: str) -> np.ndarray:
    """Columns of booleans, integers and floats, nullable or not, in one type that holds them all."""
    values = table.to_numpy(copy=True)
    if values.dtype.kind in "biuf":
        return values
    columns = []
    for name, column in table.items():
        try:
            columns.append(column.astype("float64"))
        except (TypeError, ValueError):
            raise InputError(
                f"Column {name!r} of the {what} does not hold numbers. Drop it, or encode it as the model's "
                "training data was, such as with pandas.get_dummies."
            ) from None
    return np.column_stack(columns)


def holds_numbers(values: Any) -> bool:
    """Whether a column, however nested, starts with a number."""
    first = _first(values)
    return isinstance(first, Tensor | Number | np.bool_ | pd.DataFrame)


def _first(values: Any) -> Any:
    while not isinstance(values, str | bytes | Tensor | dict | pd.DataFrame) and hasattr(values, "__len__"):
        values = next(iter(values), None) if getattr(values, "ndim", 1) else values.item()
    return values


def coded(values: Any, what: str, model: nn.Module | None = None) -> tuple[Tensor, list[str] | None, bool]:
    """Labels or groups as a tensor, the names behind its numbers if they were text, and whether those were sorted.

    Text is numbered by the model's `config.label2id`, or else by a Categorical's order, or else alphabetically.
    """
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1 and not holds_numbers(values.iloc[:, 0]):
        values = values.iloc[:, 0]
    if isinstance(values, str) or not isinstance(_first(values), str):
        return as_tensor(values, what), None, False
    column = pd.Series(values if isinstance(values, pd.Series | pd.Categorical) else list(values))
    if not all(isinstance(value, str) for value in column):
        raise InputError(f"The {what} mix text with missing values or other things. Give one name for each row.")
    known: dict[str, int] = getattr(getattr(model, "config", None), "label2id", None) or {}
    folded = {str(name).casefold(): int(number) for name, number in known.items()}
    if folded and {name.casefold() for name in column.unique()} <= folded.keys():
        return torch.tensor([folded[name.casefold()] for name in column]), sorted(known, key=known.__getitem__), False
    if isinstance(column.dtype, pd.CategoricalDtype):
        return torch.tensor(column.cat.codes.to_numpy(np.int64)), list(column.cat.categories), False
    if any(not name.startswith("label_") for name in folded):
        raise InputError(
            f"The {what} are {sorted(column.unique())[:8]}, but the model's classes are {list(known)[:8]}. "
            "Use its names, or class numbers."
        )
    numbers, names = pd.factorize(column, sort=True)
    return torch.tensor(numbers), list(names), True
