"""Guided search on CIFAR-10: its directions, its development, and its scoring, with the rivals that get tuned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

import privtune as pt
from privtune.data.shifts import shift
from privtune.lab.handles import DataHandle, Weights
from privtune.lab.steps.cifar import Labelled, Observer, as_batch, new_holder, split, tent
from privtune.models import resnet26


def learn(
    data: DataHandle,
    source: Weights,
    width: int,
    shifts: Sequence[str],
    rows: int,
    rate: float,
    batch_size: int,
    seed: int,
    device: torch.device,
) -> dict[str, Any]:
    """A direction for each of `shifts`, from one pass over the first `rows` training images."""
    train, rng = data.load()["train"], np.random.default_rng(seed)
    model = source.load_into(resnet26(width)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    directions = pt.learn_directions(
        pt.KeyParameters(model, "norm"),
        as_batch(train.x[:rows]),
        train.y[:rows],
        shifts=[partial(shift_batch, name=name, rng=rng) for name in shifts],
        rate=rate,
        batch_size=batch_size,
        batch_stats=True,
        seed=seed,
    )
    return {"lengths": directions.norm(dim=1), "weights": dict(zip(shifts, map(torch.clone, directions), strict=True))}


def learn_pooled(
    data: DataHandle,
    source: Weights,
    width: int,
    shifts: Sequence[str],
    rows: int,
    rate: float,
    batch_size: int,
    seed: int,
    device: torch.device,
) -> dict[str, Any]:
    """One direction for all `shifts` together, from as many steps as `learn` takes in all.

    Each batch draws one shift, since a holder's batch statistics come from one corruption too.
    """
    train, rng = data.load()["train"], np.random.default_rng(seed)
    model = source.load_into(resnet26(width)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    (direction,) = pt.learn_directions(
        pt.KeyParameters(model, "norm"),
        as_batch(train.x[:rows]),
        train.y[:rows],
        shifts=[lambda images: shift_batch(images, shifts[int(rng.integers(len(shifts)))], rng)],
        epochs=len(shifts),
        rate=rate,
        batch_size=batch_size,
        batch_stats=True,
        seed=seed,
    )
    return {"length": direction.norm(), "weights": {"pooled": direction.clone()}}


def develop(
    data: DataHandle,
    source: Weights,
    width: int,
    shift: str,
    method: str,
    settings: dict[str, float],
    first: int,
    support: int,
    holdout: int,
    batch_stats: int,
    seed: int,
    device: torch.device,
    queries: int = 0,
    directions: Weights | None = None,
) -> dict[str, Any]:
    """The provider rehearses `method` on a development shift of its own training images, from row `first` on."""
    train, rows = data.load()["train"], slice(first, first + support + holdout)
    if rows.stop > len(train.y):
        raise pt.InputError(f"Development needs {rows.stop} training images, and there are {len(train.y)}. Use fewer.")
    x, y = shift_batch(as_batch(train.x[rows]), shift, np.random.default_rng(seed)), torch.from_numpy(train.y[rows])
    keys = pt.KeyParameters(source.load_into(resnet26(width)).to(device), "norm")
    parts = [(x[:support], y[:support]), (x[support:], y[support:])]
    return _adapted(keys, parts, method, settings, queries, _chosen(directions, ()), (), batch_stats, seed)


def score(
    data: DataHandle,
    source: Weights,
    width: int,
    corruption: str,
    method: str,
    settings: dict[str, float],
    support: int,
    holdout: int,
    batch_stats: int,
    seed: int,
    device: torch.device,
    queries: int = 0,
    directions: Weights | None = None,
    without: Sequence[str] = (),
    watch: Sequence[int] = (),
) -> dict[str, Any]:
    """`method` on one of the 15 corruptions, with the images and the holder of `cifar.adapt`.

    Guided search leaves out the directions named in `without`. Holdout error is also recorded after each number of
    queries in `watch`. If `settings` has an `epsilon` and a `clip`, the scores come from `private_holder`.
    """
    keys = pt.KeyParameters(source.load_into(resnet26(width)).to(device), "norm")
    parts = split(data, corruption, support, holdout, seed)
    return _adapted(keys, parts, method, settings, queries, _chosen(directions, without), watch, batch_stats, seed)


def shift_batch(images: Tensor, name: str, rng: np.random.Generator) -> Tensor:
    """A named shift of uint8 `images` [rows, 3, size, size]."""
    return as_batch(shift(images.permute(0, 2, 3, 1).cpu().numpy(), name, rng))


def private_holder(
    keys: pt.KeyParameters, seen: Labelled, queries: int, batch_stats: int, epsilon: float, clip: float
) -> pt.DataHolder:
    """One image moves its whole batch, so each batch's log-likelihoods are centred and clipped together."""
    return pt.DataHolder(
        keys, *seen, metric="neg_log_loss", budget=queries, batch_stats=batch_stats, epsilon=epsilon, clip=clip
    )


def _chosen(directions: Weights | None, without: Sequence[str]) -> dict[str, Tensor]:
    stored = load_file(directions.path) if directions and directions.path else {}
    return {name: stored[name] for name in sorted(stored) if name not in without}


def _adapted(
    keys: pt.KeyParameters,
    parts: list[Labelled],
    method: str,
    settings: dict[str, Any],
    queries: int,
    directions: dict[str, Tensor],
    watch: Sequence[int],
    batch_stats: int,
    seed: int,
) -> dict[str, Any]:
    seen, unseen = parts
    observer = Observer(keys, seen, unseen, batch_stats)
    if method == "Tent":
        return {"correct": observer.correct(tent(keys, seen, seed, **settings))}
    if method == "pooled":
        return {"correct": observer.correct(keys.vector().cpu() + directions["pooled"])}
    if "epsilon" in settings:
        settings = dict(settings)
        holder = private_holder(keys, seen, queries, batch_stats, settings.pop("epsilon"), settings.pop("clip"))
    else:
        holder = new_holder(keys, seen, queries, batch_stats)
    search = {
        "Guided": lambda: pt.GuidedSearch(keys, list(directions.values()), seed=seed, **settings),
        "LCPS": lambda: pt.LCPS(keys, seed=seed, **settings),
        "CMA-ES": lambda: pt.CMAES(keys, seed=seed, **settings),
    }[method]()
    run = pt.tune(search, holder, checkpoints=[0, *watch])
    result = {
        "spent": holder.spent,
        "watched_error": [observer.error(run.snapshots[n]) for n in watch],
        "correct": observer.correct(run.theta),
    }
    if holder.epsilon:
        result["epsilon_spent"] = holder.epsilon_spent
    if isinstance(search, pt.GuidedSearch):
        mix = dict(zip(directions, search.mix.tolist(), strict=True))
        result |= {"mix": mix, "correct_unasked": observer.correct(run.snapshots[0])}
    return result
