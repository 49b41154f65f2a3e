"""1,000 last-layer queries on Adult with 1, 2 and 10 logits, beside EvoTorch's PGPE and beside a plain loop."""

import logging
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import privtune as pt
from measure import Row, Settings, faster, need
from plain_loop import accuracy, each, one_pass
from privtune.data.adult import domains
from privtune.lab.steps.adult import WIDTH
from privtune.models import fit, mlp

BATCH, SIGMA, STEP = 10, 0.1, 0.01
PLAIN_TARGETS = {1: 20, 2: 25, 10: 12}  # for each number of logits


def problem(settings: Settings, logits: int = 1) -> tuple[pt.KeyParameters, Tensor, Tensor]:
    """A briefly trained source network, with half of the target rows as support.

    One logit is the paper's network. More have torch's usual last layer, with a bias. Beyond two, a class is an
    income together with a band of a fixed projection of the inputs.
    """
    source, target = domains(settings.dataset("adult").load())
    model, direction = mlp(source.x.shape[1], WIDTH), torch.randn(source.x.shape[1])
    if logits > 1:
        model[-1] = nn.Linear(WIDTH, logits)
    edges = (source.x @ direction).quantile(torch.linspace(0, 1, max(logits // 2, 1) + 1))[1:-1]
    y, target_y = (part.y.long() + 2 * torch.bucketize(part.x @ direction, edges) for part in (source, target))
    fit(model, source.x, y, torch.optim.SGD(model.parameters(), 0.01, 0.9), epochs=2, batch_size=1024)
    support_y = target_y[::2].contiguous()
    return pt.KeyParameters(model, "last"), target.x[::2].contiguous(), support_y if logits > 1 else support_y.bool()


def tuned(keys: pt.KeyParameters, x: Tensor, y: Tensor, queries: int) -> Tensor:
    """As a user would call it, with the holder's set-up, its checks and its rounding."""
    return pt.tune(pt.PPS(keys, SIGMA, STEP, BATCH), pt.DataHolder(keys, x, y, budget=queries)).theta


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


def on_features(features: Tensor, y: Tensor, logits: int) -> Callable[[Tensor], Tensor]:
    """The accuracy of a batch of last layers, in one matrix product."""

    def score(candidates: Tensor) -> Tensor:
        if logits == 1:
            guesses = candidates @ features.T > 0
        else:
            weights, biases = candidates[:, :-logits].reshape(-1, WIDTH), candidates[:, -logits:].flatten()
            guesses = nn.functional.linear(features, weights, biases).view(len(y), -1, logits).argmax(dim=2).T
        return (guesses == y).sum(dim=1, dtype=torch.int32) / len(y)

    return score


def rows(settings: Settings) -> Iterator[Row]:
    need("evotorch")
    for logits in PLAIN_TARGETS:
        yield from race(settings, logits)


def race(settings: Settings, logits: int) -> Iterator[Row]:
    (keys, x, y), (queries, repeats) = problem(settings, logits), (100, 1) if settings.small else (1000, 5)
    with torch.no_grad():
        vectorised = on_features(keys.model[:-1](x), y, logits)
    rivals: dict[str, tuple[Callable[[], Tensor], float]] = {
        "The same search with a plain loop": (lambda: plain(keys, x, y, queries), PLAIN_TARGETS[logits]),
        "EvoTorch's PGPE, vectorised and handed cached features": (
            lambda: pgpe(keys, vectorised, queries, vectorized=True),
            2,
        ),
    }
    if logits == 1:
        one_by_one = one_pass(keys, x, y, accuracy)
        rivals["EvoTorch's PGPE, one forward pass a candidate"] = (
            lambda: pgpe(keys, one_by_one, queries, vectorized=False),
            30,
        )
    sides = {"ours": lambda: tuned(keys, x, y, queries)} | {name: work for name, (work, _) in rivals.items()}
    # The sides take turns, so that a machine whose speed drifts slows all alike. The first round warms up.
    rounds = [{name: settings.timed(work) for name, work in sides.items()} for _ in range(1 + repeats)][1:]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in sides}
    start, *ends = vectorised(torch.stack([keys.vector(), *(theta for _, theta in rounds[-1].values())])).tolist()
    set_up = statistics.median(
        settings.timed(lambda: pt.DataHolder(keys, x, y)(keys.vector()[None]))[0] for _ in rounds
    )
    candidates = pt.PPS(keys, SIGMA, STEP, 100).ask()
    ours, theirs = pt.DataHolder(keys, x, y, digits=None)(candidates), each(one_pass(keys, x, y, accuracy))(candidates)
    note = (
        f"Adult, {logits} logit(s): the median of {repeats}. Of privtune's time, {set_up:.2g} s go to tracing and "
        f"checking the model and computing its features. Support accuracy went from {start:.1%} to {ends[0]:.1%} with "
        f"privtune, and to {', '.join(f'{end:.1%}' for end in ends[1:])} with the others. On 100 candidates, its "
        f"scores and the plain loop's are at most {(ours - theirs).abs().max() * len(y):.0f} rows apart."
    )
    work = f"{queries:,} last-layer queries on {len(x):,} Adult rows, {logits} logit(s)"
    for name, (_, target) in rivals.items():
        yield faster(work, name, seconds["ours"], seconds[name], target, note)
