"""Each kind of interval holds the truth about 95% of the time, at the sizes that the notebooks use."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from privtune.lab import below
from privtune.lab.cells import Cells, count
from privtune.lab.correlations import by_configuration, correlation, residuals, spread, views
from privtune.lab.intervals import Estimate, extreme, over_runs, paired_points, share, with_row_variance, worst_of
from privtune.lab.steps.face_sizes import PAIRS
from privtune.leakage.recipes import Recipe


def assert_covers(simulate, truth, draws=400, level=0.95):
    """Fails a true 95% interval one time in a thousand, whatever the seed."""
    rng = np.random.default_rng(0)
    estimates = [simulate(rng) for _ in range(draws)]
    assert all(np.isfinite([each.low, each.high]).all() for each in estimates)
    assert sum(each.low <= truth <= each.high for each in estimates) >= stats.binom.ppf(0.001, draws, level)


@pytest.mark.parametrize("runs", [3, 10])
def test_the_mean_of_runs(runs):
    assert_covers(lambda rng: over_runs(rng.normal(1, 2, runs), "seeds"), 1)


@pytest.mark.parametrize("chance", [0.52, 0.998])
def test_the_share_of_a_thousand_tries(chance):
    assert_covers(lambda rng: share(rng.random(1000) < chance, "tries"), 100 * chance, draws=150)


@pytest.mark.parametrize("runs", [2, 3, 4, 15])
@pytest.mark.parametrize("between_runs", [0.3, 4])
def test_runs_that_share_the_luck_of_their_rows(runs, between_runs):
    assert_covers(lambda rng: with_row_variance(rng.normal(rng.normal(), between_runs, runs), 1.0, "both"), 0)


def test_paired_flags_of_four_networks_with_five_splits_each():
    def simulate(rng):
        chance = 0.5 + rng.choice([-0.3, 0.3], 400) + np.repeat(rng.normal(0, 0.02, (4, 1)), 5, axis=0)
        flags = rng.random((20, 400)) < chance
        return paired_points(flags, flags & False, "both", groups=np.repeat(range(4), 5))

    assert_covers(simulate, 50, draws=150)


def test_the_worst_of_fifteen_equal_corruptions():
    assert_covers(lambda rng: worst_of(rng.choice([-1, 0, 1], (15, 5000), p=[0.03, 0.94, 0.03]), "rows"), 0, draws=80)


def test_the_least_of_seven_equal_leads():
    assert_covers(lambda rng: extreme(min, [over_runs(rng.normal(size=3), "") for _ in range(7)]), 0, draws=150)


def test_eight_headlines_hold_together():
    def simulate(rng):
        widened = [over_runs(rng.normal(size=4), "").among(8) for _ in range(8)]
        return Estimate(0, max(each.low for each in widened), min(each.high for each in widened), "")

    assert_covers(simulate, 0, draws=150)


def test_a_count_of_six_pairs_that_all_only_just_meet_the_rule():
    assert_covers(
        lambda rng: count([Estimate(v, v - 1.96, v + 1.96, "") for v in rng.normal(-0.01, 1, 6)], below(0)), 6
    )


def table(rng, between_mains):
    """Six pairs on three networks. Each network has its own effect, and each private attribute its rows' luck."""
    effect, luck = (
        dict(zip(("gender", "race", "age"), rng.normal(0, s, 3), strict=True)) for s in (between_mains, 0.01)
    )
    fixed = {"accuracy": 0.8, "rows": 5000, "risk_interval": [0, 0.0277], "audit_interval": [0, 0.0277]}
    rows = [
        {"main": main, "private": private, "method": method, "seed": seed, **fixed}
        | {"risk": rng.normal(0, 0.003) + (method == "DP") * (effect[main] + luck[private])}
        for main, private in PAIRS
        for method in ("HPO", "DP")
        for seed in range(3)
    ]
    return Cells(pd.DataFrame(rows))


def test_the_gap_in_one_pair():
    assert_covers(lambda rng: table(rng, 0).gap(PAIRS[0], "risk", "DP", "HPO"), 0, draws=100)


def test_the_mean_gap_of_pairs_that_share_networks():
    assert_covers(lambda rng: table(rng, 0.05).over_pairs("risk", "DP", "HPO"), 0, draws=100)


def test_the_mean_gap_of_nine_tasks_with_one_private_attribute_and_a_seed_each():
    def simulate(rng):
        luck = {"HPO": rng.normal(0, 0.01), "DP": rng.normal(0, 0.01)}  # of the rows, which every task shares
        fixed = {"accuracy": 0.8, "rows": 2500, "risk_interval": [0, 0.0392], "audit_interval": [0, 0.0392]}
        rows = [
            {"main": task, "private": "gender", "method": method, "seed": task, "risk": rng.normal(mean, 0.01), **fixed}
            for task in range(9)
            for method, mean in luck.items()
        ]
        return Cells(pd.DataFrame(rows)).over_pairs("risk", "DP", "HPO")

    assert_covers(simulate, 0, draws=100)


def search(rng, configurations):
    """Trials in which a third of the configurations were promoted. Risk has deviation 1, and correlates at 0.6."""
    rate, noise, error = rng.normal(size=(3, configurations))
    first = pd.DataFrame({"configuration": range(configurations), "rate": rate, "error": error, "log_epochs": 0.0})
    first["risk"] = 0.6 * rate + 0.8 * noise
    return pd.concat([first, first[::3].assign(log_epochs=1.0)], ignore_index=True)


@pytest.mark.parametrize("configurations", [8, 25])
def test_a_partial_correlation(configurations):
    assert_covers(lambda rng: correlation(search(rng, configurations), "rate", "risk", ["log_epochs"]), 0.6, draws=200)


def test_a_correlation_pooled_over_searches_of_other_levels_that_tried_the_same_recipes():
    def simulate(rng):
        shared = search(rng, 20).assign(**asdict(Recipe(50, "focal", "SGD", 0)), seed=0, status="ok")
        own = [
            shared.assign(main=main, private=private, rate=shared.rate + level, risk=shared.risk - 3 * level)
            for level, (main, private) in enumerate(PAIRS)
        ]
        trials = pd.concat(own, ignore_index=True).assign(learning_rate=lambda rows: rows.configuration)
        rows, given = views(trials.assign(configuration=trials.index))["all"]
        return correlation(rows, "rate", "risk", given)

    assert_covers(simulate, 0.6, draws=60)


def test_any_statistic_by_configuration():
    def lead(columns):  # of one feature over another, when neither explains anything
        return np.var(residuals(columns, "error", ["rate"])) - np.var(residuals(columns, "error", ["log_epochs"]))

    assert_covers(lambda rng: by_configuration(lead, search(rng, 20)), 0, draws=100)


@pytest.mark.parametrize("configurations", [5, 12])
def test_the_spread_of_risk(configurations):
    truth = 2 * stats.norm.ppf(0.9)
    assert_covers(lambda rng: spread(search(rng, configurations), "risk", ["error", "log_epochs"]), truth, draws=200)
