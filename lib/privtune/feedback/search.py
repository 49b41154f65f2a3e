"""What every search shares: ask and tell, its own generator, and a state that can be saved."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from privtune.checks import positive, whole
from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.files import write_atomically

STATE_FORMAT = 1
_COPIES = 3  # of a batch: its perturbations, its candidates, and those handed out


class Search(ABC):
    """The provider's side. It sees candidates and their scores, and never the data.

    `theta` is its answer so far. `weights` combine the scores of a holder with several metrics.
    Every attribute is a tensor or a JSON value, which is how `save` can write any search.
    """

    smallest_batch: int

    def __init__(self, keys: KeyParameters, sigma: float, seed: int, weights: Sequence[float] | None) -> None:
        start = keys.vector().cpu()
        self.theta = start.to(torch.promote_types(start.dtype, torch.float32))
        self.layers = [[name, part.start, part.stop] for name, part in keys.layers.items()]
        self.sigma = positive("sigma", sigma)
        self.weights = None if weights is None else _checked_weights(weights)
        self.generator = torch.Generator().manual_seed(whole("seed", seed, 0))
        self._asked: Tensor | None = None

    @property
    def compares_batches(self) -> bool:
        """Whether it compares the scores of one batch with another's, which a holder with `clip` does not allow."""
        return False

    @abstractmethod
    def _propose(self, limit: int | None) -> Tensor:
        """The next candidates [n, d], at most `limit` of them. `limit` is never under `smallest_batch`."""

    @abstractmethod
    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        """Learn from one score for each candidate; higher is better."""

    def ask(self, limit: int | None = None) -> Tensor:
        """The candidates [n, d] to score next: the same ones until `tell`, and none if `limit` is too few."""
        if limit is not None and limit < (self.smallest_batch if self._asked is None else len(self._asked)):
            return self.theta.new_empty(0, len(self.theta))
        if self._asked is None:
            self._asked = self._propose(limit)
        return self._asked.clone()

    def tell(self, scores: Any) -> Tensor:
        """Take the scores of the last `ask`, and return them combined as the search used them.

        If they are refused, the search is unchanged and waits for others.
        """
        if self._asked is None:
            raise InputError("No candidates are waiting for scores. Call ask() before each tell().")
        fitness = self.combined(scores)
        if fitness.shape != (len(self._asked),):
            raise InputError(
                f"{len(self._asked)} candidates need one score each, not scores of shape {list(fitness.shape)}."
            )
        if not math.isfinite(sum(fitness.tolist())):
            raise InputError(
                "The scores hold NaN or infinity. Fix the metric, then tell() finite scores for the same batch."
            )
        self._update(self._asked, fitness)
        self._asked = None
        return fitness

    def combined(self, scores: Any) -> Tensor:
        """One number for each candidate, from its score or from its several scores and `weights`."""
        scores = torch.as_tensor(scores, dtype=torch.float64, device="cpu").detach()
        metrics = scores.shape[1] if scores.ndim == 2 else 1
        if metrics != (1 if self.weights is None else len(self.weights)):
            raise InputError(
                f"Each candidate has {metrics} score(s). Give the search weights= with one weight for each."
            )
        if self.weights is None and scores.ndim != 2:
            return scores
        return scores.reshape(-1, metrics) @ torch.tensor(self.weights or [1.0], dtype=torch.float64)

    def _normal(self, rows: int, columns: int) -> Tensor:
        self._check_memory(rows)
        return torch.randn(rows, columns, generator=self.generator, dtype=self.theta.dtype)

    def _check_memory(self, candidates: int) -> None:
        needed = _COPIES * candidates * self.theta.nbytes
        if needed > 2**30:
            import psutil  # here, so that `import privtune` works without the package

            if needed > (memory := psutil.virtual_memory().total):
                raise InputError(
                    f"A batch of {candidates:,} or more candidates of {len(self.theta):,} values needs "
                    f"{needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}. Select fewer key "
                    "parameters, lower batch_size, or raise LCPS's divisor."
                )

    def save(self, path: str | Path) -> None:
        """Write the whole state, settings and unanswered candidates included, as a safetensors file."""
        state = vars(self) | {"generator": self.generator.get_state()}
        tensors = {name: value.contiguous().clone() for name, value in state.items() if isinstance(value, Tensor)}
        values = {name: value for name, value in state.items() if name not in tensors}
        metadata = {"format": str(STATE_FORMAT), "search": type(self).__name__, "values": json.dumps(values)}
        write_atomically(Path(path), safetensors.torch.save(tensors, metadata))

    def load(self, path: str | Path) -> None:
        """Go on from a state that a search of this kind, over the same key parameters, saved."""
        try:
            with safe_open(path, "pt") as file:
                metadata, state = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            version, kind = int(metadata["format"]), metadata["search"]
            state |= json.loads(metadata["values"])
        except (SafetensorError, OSError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a saved search. Give the path that search.save wrote.") from None
        if version > STATE_FORMAT:
            raise InputError(
                f"{path} has state format {version}, and this privtune reads up to {STATE_FORMAT}. Upgrade it."
            )
        if kind != type(self).__name__ or state["layers"] != self.layers:
            raise InputError(
                f"{path} holds a {kind} search of other key parameters or another kind. Build the same search first."
            )
        self.generator.set_state(state.pop("generator"))
        vars(self).update(state)


def _checked_weights(weights: Any) -> list[float]:
    with suppress(TypeError, ValueError):
        if all(map(math.isfinite, numbers := [float(weight) for weight in weights])):
            return numbers
    raise InputError(f"weights must be a list of finite numbers, one for each metric, not {weights!r}.")


def default_batch(dimension: int) -> int:
    """4 + floor(3 ln d), the paper's rule of thumb (section 4.4), rounded up to an even number."""
    size = 4 + math.floor(3 * math.log(dimension))
    return size + size % 2
