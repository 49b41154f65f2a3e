"""Set a search's sigma and step from the model and a few rows, without labels and without a query."""

import math
from typing import Any

import torch
from torch import Tensor

from privtune.checks import whole
from privtune.devices import default_memory
from privtune.errors import InputError
from privtune.feedback.evaluation import Evaluator
from privtune.feedback.keys import KeyParameters
from privtune.feedback.metrics import log_probabilities
from privtune.feedback.search import default_batch
from privtune.rows import Rows

# Both were chosen on the development shifts of benchmarks/calibrated.py.
_REACH = 0.5  # how far one perturbation moves a row's margin, as a share of the median margin
_DRIFT = 2.0  # how far a whole run of meaningless scores would wander, in sigmas

_PERTURBATIONS, _ROUNDS = 16, 8


def calibrate(
    keys: KeyParameters,
    x: Any,
    queries: int = 1000,
    *,
    regression: bool = False,
    batch_stats: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """`sigma`, `step` and `batch_size` for `PPS(keys, **settings)` with a budget of `queries`.

    `x` is some dozens of public rows, in any form that a holder takes. A perturbation of deviation `sigma` moves a
    row's margin, the gap between its two highest logits, by half the median margin. With `regression`, it moves the
    outputs by half their deviation over the rows. Set `batch_stats` if the holder will.
    """
    queries, device = whole("queries", queries), keys.parameters()[0].device
    batch_stats = None if batch_stats is None else whole("batch_stats", batch_stats, 2)
    rows, start = Rows(x, labelled=False, model=keys.model), keys.vector().cpu()
    evaluator = Evaluator(keys, rows, device, batch_stats, default_memory(device))

    def values(candidates: Tensor) -> Tensor:
        outputs = torch.cat([each.cpu() for each in evaluator.outputs(candidates)])
        outputs = outputs if outputs.ndim > 2 else outputs[..., None]
        return outputs.double() if regression else log_probabilities(outputs, evaluator.probabilities).double()

    first = values(start[None])
    highest = None if regression else first.topk(2).indices

    def margins(found: Tensor) -> Tensor:
        return found if highest is None else -found.take_along_dim(highest, dim=-1).diff()

    scale = float(first.var(dim=1, correction=0).mean().sqrt() if regression else margins(first).median())
    if not margins(first).isfinite().all():
        raise InputError("The model's outputs on these rows hold NaN or infinity. Check them for missing values.")
    target = _REACH * (scale or 1.0)  # a last layer of zeros has no margin
    generator = torch.Generator().manual_seed(whole("seed", seed, 0))
    delta, sigma = torch.randn(_PERTURBATIONS, len(keys), generator=generator).to(start), 0.01
    for _ in range(_ROUNDS):  # two will do where the outputs are linear in the key parameters
        change = float((margins(values(start + sigma * delta)) - margins(first)).square().mean().sqrt())
        if 0.9 < change / target < 1.1:
            break
        sigma *= 1 / 30 if math.isnan(change) else min(max(target / (change or 1e-30), 1 / 30), 30)
    if not 1 / 3 < change / target < 3:
        raise InputError(
            "No sigma moves the model's outputs by a useful amount. Select key parameters that lead to the output, "
            "such as the last layer's, and give rows like those that the model was trained on."
        )
    # With z-scores that mean nothing, a batch moves each value by step * sqrt(2 / batch), and the moves add as a walk.
    batch = min(default_batch(len(keys)), max(2, queries // 8 * 2))
    return {"sigma": sigma, "step": _DRIFT * sigma * batch / math.sqrt(2 * queries), "batch_size": batch}
