"""Time the holder's tuned path beside a plain load-and-forward loop, on the same searches.

python benchmarks/feedback_speed.py adult --data DIR
python benchmarks/feedback_speed.py sweep
"""

import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import privtune as pt
from privtune.data import adult as adult_reader
from privtune.data import load
from privtune.lab.provenance import processor
from privtune.lab.workers import one_thread
from privtune.models import fit, mlp, resnet26, seeded

app = typer.Typer(add_completion=False, help=__doc__)
Scorer = Callable[[Tensor], Tensor]


def plain_loop(keys: pt.KeyParameters, x: Tensor, y: Tensor, metric: Callable, *, batch_stats: bool = False) -> Scorer:
    """One whole forward pass a candidate. In train mode, that pass also estimates the batch statistics."""
    model = copy.deepcopy(keys.model).train(batch_stats)
    if x.ndim == 4:  # the holder's layout, so that only the saved work is measured
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    parameters = keys.parameters(model)

    @torch.no_grad()
    def score(candidates: Tensor) -> Tensor:
        scores = []
        for theta in candidates:
            nn.utils.vector_to_parameters(theta, parameters)
            scores.append(float(metric(model(x), y)))
        return torch.tensor(scores, dtype=torch.float64)

    return score


def race(
    new_search: Callable[[], pt.Search], queries: int, turns: int, builders: dict[str, Callable[[], Scorer]]
) -> tuple[dict[str, float], float]:
    """Each scorer's seconds for the same search, set-up included, and the widest gap between their scores.

    The scorers take `turns` at it, so that a machine whose speed drifts slows both alike.
    """
    seconds, parties = dict.fromkeys(builders, 0.0), {}
    for turn in range(1, turns + 1):
        for name, build in builders.items():
            started = time.perf_counter()
            search, score, scores = parties[name] = parties.get(name) or (new_search(), build(), [])
            while len(scores) < queries * turn / turns:
                scores += search.tell(score(search.ask())).tolist()
            seconds[name] += time.perf_counter() - started
    return seconds, max(abs(a - b) for a, b in zip(parties["plain"][2], parties["tuned"][2], strict=True))


def report(work: str, races: list[tuple[dict[str, float], float]]) -> None:
    plain, tuned = (statistics.median(seconds[name] for seconds, _ in races) for name in ("plain", "tuned"))
    print(f"{work}; {processor()}, one thread, torch {torch.__version__}, median of {len(races)}")
    print(f"plain {plain:.3f} s, tuned {tuned:.3f} s: {plain / tuned:.2f} times faster")
    print(f"largest difference between their scores: {max(gap for _, gap in races):.1e}")


@app.command()
def adult(data: Path | None = None, repeats: int = 11) -> None:
    """1,000 PPS queries on the last layer, with half of Adult's target rows as support."""
    source, target = adult_reader.domains(load("adult", data))
    model, x, y = mlp(source.x.shape[1], 80), target.x[::2].contiguous(), target.y[::2].contiguous()
    fit(model, source.x, source.y, torch.optim.SGD(model.parameters(), 0.01, 0.9), epochs=2, batch_size=1024)
    keys = pt.KeyParameters(model, "last")
    builders = {
        "tuned": lambda: pt.DataHolder(keys, x, y, digits=None),
        "plain": lambda: plain_loop(keys, x, y, lambda out, y: ((out[:, 0] > 0) == y).double().mean()),
    }
    report(
        f"1,000 queries on {len(x):,} rows",
        [race(lambda: pt.PPS(keys, batch_size=10), 1000, 1, builders) for _ in range(repeats)],
    )


@app.command()
def sweep(rows: int = 16, width: int = 64, repeats: int = 1) -> None:
    """One LCPS sweep of ResNet-26's normalisation layers. Time does not depend on the pixels, so they are random."""
    keys, x, y = (
        pt.KeyParameters(resnet26(width), "norm"),
        torch.randint(256, (rows, 3, 32, 32)),
        torch.arange(rows) % 10,
    )

    def likelihood(outputs: Tensor, labels: Tensor) -> Tensor:  # unlike accuracy, it shows any difference
        return -nn.functional.cross_entropy(outputs, labels)

    builders = {
        "tuned": lambda: pt.DataHolder(keys, x, y, metric=likelihood, digits=None, batch_stats=rows),
        "plain": lambda: plain_loop(keys, x, y, likelihood, batch_stats=True),
    }
    queries = sum(pt.LCPS(keys).units)
    report(
        f"{queries} queries on {rows} images",
        [race(lambda: pt.LCPS(keys), queries, 30, builders) for _ in range(repeats)],
    )


if __name__ == "__main__":
    with one_thread(), seeded(0):
        app()
