"""Where rows are kept: in memory as columns, or in a Dataset that is read when they are asked for."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from privtune.columns import as_tensor, holds_numbers
from privtune.errors import InputError
from privtune.inputs import Batch, keywords, length, mapped, takes, tensors

_LABEL_NAMES = ("labels", "label")
_BLOCK = 256  # rows of a Dataset that are held at once while its labels are read


@dataclass(frozen=True)
class Stored:
    batch: Batch

    def __len__(self) -> int:
        return length(self.batch)

    def read(self, index: slice | Tensor) -> Batch:
        return mapped(lambda tensor: tensor[index], self.batch)

    def subset(self, index: Tensor) -> "Stored":
        return Stored(self.read(index))


@dataclass(frozen=True)
class Fetched:
    """The items numbered `order` of a Dataset. With `sums`, an item that has changed since `watched` gets a warning."""

    dataset: Any
    order: Sequence[int]
    collate: Callable[[list[Any]], Any]
    model: nn.Module | None
    label: str | None
    sums: dict[int, str] | None = None

    def __len__(self) -> int:
        return len(self.order)

    def read(self, index: slice | Tensor) -> Batch:
        return _converted(self._split(index)[0], self.model)

    def subset(self, index: Tensor) -> "Fetched":
        return replace(self, order=self._numbers(index))

    def watched(self) -> "Fetched":
        return replace(self, sums={number: _sums(self.dataset[number]) for number in self.order})

    def labels(self) -> Any:
        labels = []
        for start in range(0, len(self), _BLOCK):
            if (block := self._split(slice(start, start + _BLOCK))[1]) is None:
                return None
            labels += [torch.as_tensor(label) if holds_numbers(label) else label for label in block]
        return labels

    def _numbers(self, index: slice | Tensor) -> Sequence[int]:
        return self.order[index] if isinstance(index, slice) else [self.order[row] for row in index.tolist()]

    def _split(self, index: slice | Tensor) -> tuple[Any, Any]:
        items = [self.dataset[number] for number in self._numbers(index)]
        if self.sums and [self.sums[number] for number in self._numbers(index)] != [_sums(item) for item in items]:
            warnings.warn(
                "The Dataset's rows have changed since the holder was built, so its scores are no longer comparable. "
                "Remove random transforms, or build a new holder after changing the data.",
                stacklevel=2,
            )
        batch = self.collate(items)
        if isinstance(batch, Mapping):
            return _without_labels(batch, self.label)
        if not isinstance(batch, tuple | list):
            return batch, None
        count = _leading_inputs(batch, self.model)
        inputs, labels = batch[0] if count == 1 else tuple(batch[:count]), batch[count] if count < len(batch) else None
        return _without_labels(inputs, None)[0] if isinstance(inputs, Mapping) else inputs, labels


def opened(x: Any, label: str | None, model: nn.Module | None) -> tuple[Stored | Fetched, Callable[[], Any]]:
    """The inputs in `x`, and a function that gives the labels among them, or None. `label` names their column."""
    dataset = x.dataset if isinstance(x, DataLoader) else x
    if isinstance(dataset, IterableDataset):
        raise InputError("An IterableDataset cannot be read by row. Pass tensors or a map-style Dataset.")
    if isinstance(x, Mapping) and any(hasattr(part, "column_names") for part in x.values()):
        raise InputError(f"The inputs hold several splits. Pass one of them: {', '.join(map(repr, x))}.")
    of_dicts = isinstance(x, list) and x and isinstance(x[0], Mapping)
    if isinstance(x, DataLoader | Dataset) or hasattr(x, "column_names") or of_dicts:
        order, collate = (_sampled(x), x.collate_fn) if isinstance(x, DataLoader) else (range(len(x)), _collated)
        source = Fetched(dataset, order, collate, model, label)
        return source, source.labels
    labels = None
    if isinstance(x, Mapping):
        x, labels = _without_labels(x, label)
    elif isinstance(x, pd.DataFrame) and label is not None:
        x, labels = x.drop(columns=label, errors="ignore"), _without_labels(dict(x), label)[1]
    elif isinstance(x, tuple) and not _several(x, model):
        x = list(x)
    return Stored(_converted(x, model)), lambda: labels


def _sampled(loader: DataLoader) -> list[int]:
    """The rows that the loader's sampler yields. A shuffled order is the same each time."""
    if loader.batch_sampler is None:
        raise InputError("The DataLoader has no batch_size, so its items are not rows. Give it one.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        rows = loader.sampler if loader.batch_size else (row for batch in loader.batch_sampler for row in batch)
        order = [int(row) for row in rows]
    if len(set(order)) < len(order):
        raise InputError("The DataLoader's sampler repeats rows. Pass a DataLoader that reads each row once.")
    return order


def _collated(items: list[Any], nested: bool = False) -> Any:
    """Rows as columns. Lists stay lists, so that a column which the model does not take may hold anything."""
    first = items[0]
    if isinstance(first, Mapping):
        return {name: [item[name] for item in items] for name in first}
    if isinstance(first, tuple | list) and not nested:
        return tuple(_collated(list(column), nested=True) for column in zip(*items, strict=True))
    if isinstance(first, tuple) and all(isinstance(each, Tensor | np.ndarray) for each in first):
        return _collated(items)
    return items if nested else as_tensor(items, "inputs")


def _leading_inputs(batch: Sequence[Any], model: nn.Module | None) -> int:
    """How many of a Dataset's columns are inputs, as in (ids, mask, label) but not (image, label, index)."""
    most = max(len(batch) - 1, 1)
    if most > 1 and takes(model, most) and np.ndim(batch[1][0]) > 0:
        return most
    return next((count for count in range(1, len(batch) + 1) if takes(model, count)), 1)


def _several(x: tuple[Any, ...], model: nn.Module | None) -> bool:
    """Whether a tuple holds the model's arguments, and not rows as `zip(*pairs)` gives them."""
    shapes = {getattr(each, "shape", ()) for each in x}
    return (len(x) > 1 and takes(model, len(x))) or (len(shapes) > 1 and len({shape[:1] for shape in shapes}) == 1)


def _without_labels(columns: Mapping[str, Any], label: str | None) -> tuple[dict[str, Any], Any]:
    if label is not None and label not in columns:
        raise InputError(f"There is no column {label!r} for the labels. Choose from: {', '.join(map(str, columns))}.")
    names = [name for name in (label, *_LABEL_NAMES) if name is not None and name in columns]
    return {name: columns[name] for name in columns if name not in names}, columns[names[0]] if names else None


def _converted(inputs: Any, model: nn.Module | None) -> Batch:
    batch: Batch
    if isinstance(inputs, Mapping):
        batch = _for_model(inputs, model)
    elif isinstance(inputs, tuple):
        batch = tuple(as_tensor(each, f"input {number}") for number, each in enumerate(inputs))
    else:
        return as_tensor(inputs, "inputs")
    if len({len(tensor) for tensor in tensors(batch)}) > 1:
        raise InputError(f"The inputs have {[len(t) for t in tensors(batch)]} rows. Give each the same number.")
    return batch


def _for_model(columns: Mapping[str, Any], model: nn.Module | None) -> Batch:
    """The columns that the model takes. Text that it does not name, such as what was tokenised, is left out."""
    names, any_name = keywords(model)
    kept = [name for name in columns if name in names or holds_numbers(columns[name])]
    if not kept:
        raise InputError(f"No column of the inputs holds numbers: {list(columns)}. Tokenise or encode them first.")
    if not any_name and not names.intersection(kept):
        if len(kept) == 1:
            return as_tensor(columns[kept[0]], f"column {kept[0]!r}")
    elif not any_name and (unknown := [name for name in kept if name not in names]):
        warnings.warn(f"The model's forward takes no {unknown}, so they are left out of its inputs.", stacklevel=2)
        kept = [name for name in kept if name in names]
    return {name: as_tensor(columns[name], f"column {name!r}") for name in kept}


def _sums(item: Any) -> str:
    leaves = tree_leaves(dict(item) if isinstance(item, Mapping) else item)
    return str([float(leaf.sum()) for leaf in leaves if isinstance(leaf, Tensor | np.ndarray) and holds_numbers(leaf)])
