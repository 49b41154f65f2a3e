"""Noise and its accounting, both from OpenDP, which loads only for a private holder.

Privacy is counted as rho, in zero-concentrated differential privacy, where the costs of answers add up.
"""

import math
from functools import cache
from typing import Any

from privtune.errors import extra


def noisy(totals: list[int], sensitivity: float, rho: float) -> list[int]:
    """`totals` with discrete Gaussian noise that costs at most `rho`, if one row moves them by up to `sensitivity`."""
    return _calibrated(sensitivity, rho)(totals)


@cache
def epsilon_of(rho: float, delta: float) -> float:
    if rho in (0, math.inf):
        return rho
    combinators = _opendp("combinators")
    convert = combinators.make_fix_delta(combinators.make_zCDP_to_approxDP(_gaussian(1.0)), delta)
    return convert.map(math.sqrt(2 * rho))[0]  # noise of deviation 1 costs rho at this sensitivity


@cache
def rho_of(epsilon: float, delta: float) -> float:
    """Nearly the largest rho that still gives (`epsilon`, `delta`)."""
    low, high = 0.0, min(epsilon, 1e4)  # OpenDP's conversion overflows at a larger rho, which would promise nothing
    while high - low > 1e-7 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if epsilon_of(middle, delta) <= epsilon else (low, middle)
    return low


@cache
def _calibrated(sensitivity: float, rho: float) -> Any:
    scale = sensitivity / math.sqrt(2 * rho)
    while (measurement := _gaussian(scale)).map(sensitivity) > rho:  # OpenDP rounds against us, and has the last word
        scale *= 1 + 1e-12
    return measurement


def _gaussian(scale: float) -> Any:
    domains, distance = _opendp("domains"), _opendp("metrics").l2_distance(T="f64")
    return _opendp("measurements").make_gaussian(domains.vector_domain(domains.atom_domain(T="i64")), distance, scale)


def _opendp(module: str) -> Any:
    """One module at a time, because `opendp.prelude` takes seconds to load."""
    extra("opendp.mod", "private").enable_features("contrib")
    return extra(f"opendp.{module}", "private")
