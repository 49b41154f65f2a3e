"""The loop between a search and a data holder."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
from torch import Tensor
from tqdm import tqdm

from privtune.checks import whole
from privtune.errors import InputError
from privtune.feedback.holder import DataHolder
from privtune.feedback.search import Search


@dataclass(frozen=True)
class Run:
    """`history` has a row a batch: the queries so far, and the batch's mean and best score.

    `snapshots` maps each checkpoint to the search's answer after at most that many queries.
    """

    theta: Tensor
    history: pd.DataFrame
    snapshots: dict[int, Tensor]


def tune(search: Search, holder: DataHolder, queries: int | None = None, checkpoints: Iterable[int] = ()) -> Run:
    """Ask and tell until no further batch fits the holder's budget, or `queries` if that is less."""
    limits = [n for n in (holder.remaining, None if queries is None else whole("queries", queries, 0)) if n is not None]
    if not limits:
        raise InputError("Nothing would stop this search. Give the holder a budget, or pass queries=.")
    budget, spent = min(limits), 0
    waiting, snapshots, history = sorted(set(checkpoints)), {}, []
    with tqdm(desc="tuning", total=budget, unit="query", delay=20, mininterval=2, leave=False, position=0) as bar:
        while len(candidates := search.ask(budget - spent)):
            while waiting and waiting[0] < spent + len(candidates):
                snapshots[waiting.pop(0)] = search.theta.clone()
            scores = search.tell(holder(candidates)).tolist()
            spent += len(candidates)
            history.append((spent, sum(scores) / len(scores), max(scores)))
            bar.update(len(candidates))
    if not history:
        raise InputError(
            f"A budget of {budget} queries is less than one batch of {search.smallest_batch}. "
            "Raise the budget, or lower batch_size."
        )
    snapshots |= {checkpoint: search.theta.clone() for checkpoint in waiting}
    return Run(search.theta.clone(), pd.DataFrame(history, columns=["queries", "mean", "best"]), snapshots)
