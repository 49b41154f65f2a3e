"""The loop between a search and a data holder."""

import math
import statistics
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from privtune.checks import whole
from privtune.errors import InputError
from privtune.feedback.search import Search

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Holder(Protocol):
    """All that `tune` needs of a holder, here or on another machine."""

    @property
    def remaining(self) -> int | None: ...

    def __call__(self, candidates: Any) -> Tensor: ...


@dataclass(frozen=True)
class Run:
    """`history` has a row a batch: the queries so far, and the batch's mean and best score.

    `snapshots` maps each checkpoint to the search's answer after at most that many queries. A checked run has the
    scores of its `start` and `end`, and the `noise` that a gain must pass to be believed.
    """

    theta: Tensor
    history: pd.DataFrame
    snapshots: dict[int, Tensor]
    start: float | None = None
    end: float | None = None
    noise: float | None = None

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the scores against the queries, on new axes or on `ax`."""
        import matplotlib.pyplot as plt  # here, so that `import privtune` works without the package

        ax, queries = ax or plt.subplots(layout="constrained")[1], self.history["queries"]
        ax.plot(queries, self.history["best"], color="C0", alpha=0.35, label="a batch's best")
        ax.plot(queries, self.history["mean"], color="C0", label="a batch's mean")
        title = "Scores of the search's candidates"
        if self.start is not None and self.end is not None and self.noise is not None:
            ax.axhspan(self.start - self.noise, self.start + self.noise, color="0.5", alpha=0.15, lw=0, label="noise")
            ax.plot([0, queries.iloc[-1]], [self.start, self.end], "o", color="C1", label="start and end")
            title = f"The score went from {self.start:.3g} to {self.end:.3g}"
        ax.set(xlabel="queries", ylabel="score on the holder's rows", title=title)
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=4, frameon=False, fontsize="small")
        return ax


def tune(
    search: Search, holder: Holder, queries: int | None = None, checkpoints: Iterable[int] = (), *, check: bool = False
) -> Run:
    """Ask and tell until no further batch fits the holder's budget, or `queries` if that is less.

    With `check`, the last two of those queries score the start and the end, and a gain within noise gets a warning.
    """
    if getattr(holder, "centred", False) and search.compares_batches:
        raise InputError(
            f"This {type(search).__name__} compares scores between batches, and a holder with clip= centres each batch "
            "by itself. Use PPS, GuidedSearch, CMAES or LCPS(importance=False), or a holder without clip=."
        )
    remaining = holder.remaining_for(search) if hasattr(holder, "remaining_for") else holder.remaining
    limits = [n for n in (remaining, None if queries is None else whole("queries", queries, 0)) if n is not None]
    if not limits:
        raise InputError("Nothing would stop this search. Give the holder a budget, or pass queries=.")
    budget, spent, origin = min(limits) - 2 * bool(check), 0, search.theta.clone()
    waiting, snapshots, batches = sorted(set(checkpoints)), {}, []
    with tqdm(desc="tuning", total=budget, unit="query", delay=20, mininterval=2, leave=False, position=0) as bar:
        while len(candidates := search.ask(budget - spent)):
            while waiting and waiting[0] < spent + len(candidates):
                snapshots[waiting.pop(0)] = search.theta.clone()
            scores = search.tell(holder(candidates)).tolist()
            spent += len(scores)
            batches.append((spent, scores))
            bar.update(len(scores))
    if not batches:
        raise InputError(
            f"A budget of {min(limits)} queries is less than one batch of {search.smallest_batch}"
            f"{' and the 2 of the check' if check else ''}. Raise the budget, or lower batch_size."
        )
    snapshots |= {checkpoint: search.theta.clone() for checkpoint in waiting}
    history = [(done, sum(scores) / len(scores), max(scores)) for done, scores in batches]
    run = Run(search.theta.clone(), pd.DataFrame(history, columns=["queries", "mean", "best"]), snapshots)
    flat = _warn_if_flat([scores for _, scores in batches], 0.5 if check else 1.0)
    if not check:
        return run
    # In one call, since private scores may compare only within one.
    start, end = search.combined(holder(torch.stack([origin, run.theta]))).tolist()
    noise = _noise([scores for _, scores in batches], (start + end) / 2, holder)
    if end - start <= noise and not flat:
        verdict = "is a loss" if end < start - noise else f"is within the noise of {noise:.2g}"
        warnings.warn(
            f"The score went from {start:.4g} to {end:.4g}, which {verdict}. Judge it on other rows before "
            "deploying it, or try again with sigma and step from privtune.calibrate, more queries or more rows.",
            stacklevel=2,
        )
    return replace(run, start=start, end=end, noise=noise)


def _warn_if_flat(batches: list[list[float]], share: float) -> bool:
    """Whether at least this `share` of the batches told the search nothing."""
    batches = batches if len(batches[0]) > 1 else [[score for scores in batches for score in scores]]
    flat = sum(min(scores) == max(scores) for scores in batches)
    if flat >= share * len(batches):
        warnings.warn(
            f"The scores were flat: in {flat} of {len(batches)} batches every candidate scored the same, which tells "
            "a search nothing. Raise sigma (privtune.calibrate sets it), ask the holder for more digits, or check "
            "that the key parameters lead to the output.",
            stacklevel=3,
        )
    return flat >= share * len(batches)


def _noise(batches: list[list[float]], score: float, holder: Holder) -> float:
    """Two standard errors: of a late batch's mean or, if larger, of a share of the holder's rows."""
    late = batches[len(batches) * 3 // 4 :]
    private = getattr(holder, "epsilon", None) is not None  # then each of the two scores has noise of its own
    variance = statistics.fmean(statistics.pvariance(each) * (2 if private else 1 / len(each)) for each in late)
    rows = None if getattr(holder, "centred", False) else getattr(holder, "rows", None)
    if rows and 0 < score < 1:
        variance = max(variance, score * (1 - score) / rows)
    return 2 * math.sqrt(variance)
