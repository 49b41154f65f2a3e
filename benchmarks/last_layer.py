"""1,000 last-layer queries on Adult, beside EvoTorch's PGPE and beside a plain loop."""

import logging
import statistics
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import Tensor

import privtune as pt
from measure import Row, Settings, faster
from plain_loop import each, one_pass
from privtune.data.adult import domains
from privtune.lab.steps.adult import WIDTH
from privtune.models import fit, mlp

BATCH, SIGMA, STEP = 10, 0.1, 0.01


def problem(settings: Settings) -> tuple[pt.KeyParameters, Tensor, Tensor]:
    """A briefly trained source network, with half of the target rows as support."""
    source, target = domains(settings.dataset("adult").load())
    model = mlp(source.x.shape[1], WIDTH)
    fit(model, source.x, source.y, torch.optim.SGD(model.parameters(), 0.01, 0.9), epochs=2, batch_size=1024)
    return pt.KeyParameters(model, "last"), target.x[::2].contiguous(), target.y[::2].bool()


def tuned(keys: pt.KeyParameters, x: Tensor, y: Tensor, queries: int) -> Tensor:
    """As a user would call it, with the holder's set-up, its checks and its rounding."""
    return pt.tune(pt.PPS(keys, SIGMA, STEP, BATCH), pt.DataHolder(keys, x, y, budget=queries)).theta


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    return ((outputs[:, 0] > 0) == labels).sum() / len(labels)


def plain(keys: pt.KeyParameters, x: Tensor, y: Tensor, queries: int) -> Tensor:
    search, score = pt.PPS(keys, SIGMA, STEP, BATCH), each(one_pass(keys, x, y, accuracy))
    for _ in range(queries // BATCH):
        search.tell(score(search.ask()))
    return search.theta


def pgpe(keys: pt.KeyParameters, score: Callable, queries: int, *, vectorized: bool) -> Tensor:
    """PGPE set up as PPS is: mirrored pairs, z-scores, a fixed deviation and plain steps, with no logging."""
    from evotorch import Problem
    from evotorch.algorithms import PGPE

    logging.getLogger("evotorch").setLevel(logging.WARNING)

    def fitness(values: Tensor) -> Tensor:  # EvoTorch's read-only tensors would slow every operation on them
        return score(values.as_subclass(Tensor))

    task = Problem("max", fitness, solution_length=len(keys), vectorized=vectorized, store_solution_stats=False, seed=0)
    search = PGPE(
        task,
        popsize=BATCH,
        center_init=keys.vector(),
        stdev_init=SIGMA,
        center_learning_rate=STEP / SIGMA,
        stdev_learning_rate=0.0,
        stdev_max_change=None,
        optimizer=None,
        ranking_method="normalized",
    )
    search.run(queries // BATCH)
    return torch.as_tensor(search.status["center"]).clone()


def rows(settings: Settings) -> Iterator[Row]:
    if not find_spec("evotorch"):
        raise pt.InputError("This benchmark needs EvoTorch. Install it with: pip install -e '.[benchmark]'")
    (keys, x, y), (queries, repeats) = problem(settings), (100, 1) if settings.small else (1000, 11)
    with torch.no_grad():
        features = keys.model[:-1](x)

    def on_features(candidates: Tensor) -> Tensor:
        return ((candidates @ features.T > 0) == y).sum(dim=1, dtype=torch.int32) / len(y)

    rivals = {
        "EvoTorch's PGPE, one forward pass a candidate": (
            lambda: pgpe(keys, one_pass(keys, x, y, accuracy), queries, vectorized=False),
            30,
        ),
        "EvoTorch's PGPE, vectorised and handed cached features": (
            lambda: pgpe(keys, on_features, queries, vectorized=True),
            3,
        ),
        "The same search with a plain loop": (lambda: plain(keys, x, y, queries), None),
    }
    sides = {"ours": lambda: tuned(keys, x, y, queries)} | {name: work for name, (work, _) in rivals.items()}
    # The sides take turns, so that a machine whose speed drifts slows all alike. The first round warms up.
    rounds = [{name: settings.timed(work) for name, work in sides.items()} for _ in range(1 + repeats)][1:]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in sides}
    start, *ends = on_features(torch.stack([keys.vector(), *(theta for _, theta in rounds[-1].values())])).tolist()
    set_up = statistics.median(
        settings.timed(lambda: pt.DataHolder(keys, x, y)(keys.vector()[None]))[0] for _ in rounds
    )
    note = (
        f"Adult: the median of {repeats}. Of privtune's time, {set_up:.2g} s go to tracing and checking the model "
        f"and computing its features. Support accuracy went from {start:.1%} to {ends[0]:.1%} with privtune, "
        f"and to {', '.join(f'{end:.1%}' for end in ends[1:])} with the others."
    )
    work = f"{queries:,} last-layer queries on {len(x):,} Adult rows"
    for name, (_, target) in rivals.items():
        yield faster(work, name, seconds["ours"], seconds[name], target, note)
