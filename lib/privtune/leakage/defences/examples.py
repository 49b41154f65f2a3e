"""What a defence is given: embeddings from tensors or arrays, and labels of any type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from privtune.errors import InputError
from privtune.inputs import explained
from privtune.rows import as_tensor


@dataclass(frozen=True)
class Examples:
    """The provider's training images with both of their labels, all on the network's device.

    Labels may be of any type, and are kept as class numbers. Main labels that are already such stay as they are.
    """

    images: Tensor
    main: Tensor
    private: Tensor

    def __post_init__(self) -> None:
        if self.main is not None and not _are_class_numbers(self.main):
            object.__setattr__(self, "main", class_numbers(self.main, "main"))
        if self.private is not None:
            object.__setattr__(self, "private", class_numbers(self.private, "private"))


def as_embeddings(values: Any) -> Tensor:
    """A finite matrix of floats. An array's become float32, as a network's are."""
    found = as_tensor(values, "embeddings")
    if found.ndim != 2 or not found.numel():
        raise InputError(f"Embeddings must have shape [rows, width], not {list(found.shape)}. Reshape them.")
    if not isinstance(values, Tensor) or found.dtype != torch.float64:
        found = found.float()
    if not found.isfinite().all():
        raise InputError("The embeddings hold NaN or infinity. Remove those rows.")
    return found.contiguous()  # a DataFrame's lie column by column, and would be summed in another order


def to_fit(values: Any) -> Tensor:
    if len(embeddings := as_embeddings(values)) < 2:
        raise InputError("A defence cannot be fitted to one row. Pass many more rows than the embedding is wide.")
    return embeddings


@torch.no_grad()
def filtered(module: nn.Module, embeddings: Any) -> Any:
    """`embeddings` through a fitted filter: a tensor for a tensor, and otherwise an array."""
    like = next(iter(module.state_dict().values()), given := as_embeddings(embeddings))
    with explained(given):
        result = module(given.to(like))
    return result if isinstance(embeddings, Tensor) else result.cpu().numpy()


def class_numbers(labels: Any, what: str) -> Tensor:
    """Labels of any type as 0, 1, ..., in their sorted order."""
    is_tensor = isinstance(labels, Tensor)
    values = np.asarray(labels.cpu().tolist() if is_tensor else labels, dtype=object)
    if values.ndim == 0 or values.size != len(values):
        raise InputError(f"The {what} labels must be one value a row, not of shape {list(values.shape)}.")
    numbers = torch.from_numpy(pd.factorize(values.ravel(), sort=True)[0])
    if (numbers < 0).any():
        raise InputError(f"Some {what} labels are missing. Remove those rows, or give them a class of their own.")
    return numbers.to(labels.device) if is_tensor else numbers


def _are_class_numbers(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.dtype == torch.long and labels.ndim == 1 and bool((labels >= 0).all())


def private_classes(examples: Any, rows: int) -> Tensor:
    """The private class of each of so many `rows`, from `Examples` or from the labels themselves."""
    if (labels := examples.private if isinstance(examples, Examples) else examples) is not None:
        classes = class_numbers(labels, "private")
        if len(classes) != rows:
            raise InputError(f"There are {rows} rows but {len(classes)} private labels. Give one for each row.")
        if 0 < classes.max() < max(rows // 2, 2):
            return classes
    raise InputError("This defence needs private labels of at least two classes. Put a continuous attribute in bins.")
