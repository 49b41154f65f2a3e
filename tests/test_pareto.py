import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import privtune as pt
from privtune.leakage.pareto import pareto_front
from privtune.leakage.recipes import Recipe, table_1

SPACE = {"trade": (0.0, 1.0), "waste": (0.0, 1.0)}


def bowl(config, budget):
    return config["trade"] ** 2 + config["waste"] + 0.3 / budget, (1 - config["trade"]) ** 2 + config["waste"]


def of_table_1(config, budget):
    recipe = Recipe.of(config)
    if recipe.head == "ArcFace":
        raise pt.TrialFailed("collapsed")
    return abs(np.log10(recipe.learning_rate) + 3) / budget, -np.log10(recipe.weight_decay)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=12))
def test_the_front_is_what_nothing_beats(points):
    expected = [not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
    assert pareto_front(np.array(points).reshape(-1, 2)).tolist() == expected


def test_one_cycle_has_the_papers_rungs_and_only_full_trials_are_on_the_front():
    study = pt.pareto_search(lambda config, budget: bowl(config, 1000 - budget), SPACE, trials=22, budgets=(5, 120))
    assert study.trials.budget.tolist() == [13] * 9 + [40] * 3 + [120] + [40] * 5 + [120] * 4
    assert set(study.front.budget) == {120} and study.front.error.is_monotonic_increasing


def test_the_surrogate_proposes_better_trials_than_chance():
    trials = pt.pareto_search(bowl, SPACE, trials=44, budgets=(1, 9)).trials.drop_duplicates("configuration")
    assert (trials.origin == "surrogate").sum() >= 10
    assert trials.waste[trials.origin == "surrogate"].mean() < 0.3


def test_one_objective_with_extra_values():
    def objective(config, budget):
        return {"error": config["waste"], "seen": budget}

    study = pt.pareto_search(objective, SPACE, trials=13, budgets=(1, 9), objectives=["error"])
    assert study.front.error.tolist() == [study.trials.error.min()] and study.trials.seen.eq(study.trials.budget).all()


def test_failed_trials_are_recorded_and_never_reach_the_front():
    def objective(config, budget):
        if config["trade"] < 0.15:
            return np.nan, 0.0
        if config["trade"] < 0.3:
            raise torch.OutOfMemoryError
        if config["trade"] > 0.8:
            raise pt.TrialFailed("collapsed", {"error": 0.0, "risk": 0.0})
        return bowl(config, budget)

    study = pt.pareto_search(objective, SPACE, trials=44, budgets=(1, 9))
    assert len(study.trials) == 44 and set(study.trials.status) == {
        "ok",
        "diverged",
        "out of memory",
        "collapsed",
    }
    assert set(study.front.status) == {"ok"} and study.trials.risk[study.trials.status == "collapsed"].eq(0).all()
    assert study.trials.status[9:13].eq("ok").all()  # the first bracket's promotions


def test_a_search_with_no_usable_trial_is_an_error():
    with pytest.raises(pt.SearchFailed, match="5 diverged"):
        pt.pareto_search(lambda *_: (np.inf, 0), SPACE, trials=5)


def test_a_small_space_ends_the_search_early():
    study = pt.pareto_search(
        lambda config, _: (config["n"], -config["n"]), {"n": list(range(10))}, trials=200, budgets=(1, 3)
    )
    assert 0 < len(study.trials) < 200


def test_a_killed_search_resumes_to_the_trials_of_an_unbroken_one(tmp_path):
    journal = tmp_path / "search.jsonl"
    script = (
        "import sys, time, privtune as pt\nfrom test_pareto import of_table_1, table_1\ncalls = []\n"
        "def stalling(*trial):\n    calls.append(1)\n    time.sleep(600 * (len(calls) > 17))\n"
        "    return of_table_1(*trial)\n"
        "pt.pareto_search(stalling, table_1(), 30, (1, 9), journal=sys.argv[1])\n"
    )
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    with subprocess.Popen(
        [sys.executable, "-c", script, journal], cwd=Path(__file__).parent, env=environment
    ) as process:
        while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") == 18):
            time.sleep(0.1)
        process.kill()
    journal.write_text(journal.read_text() + '{"config": {"batch')
    calls = []
    resumed = pt.pareto_search(
        lambda *trial: calls.append(1) or of_table_1(*trial), table_1(), 30, (1, 9), journal=journal
    )
    assert len(calls) == 13
    assert resumed.trials.equals(pt.pareto_search(of_table_1, table_1(), 30, (1, 9)).trials)


def test_a_finished_journal_of_format_1_is_read_without_smac(tmp_path, monkeypatch):
    journal = shutil.copy(Path(__file__).parent / "formats" / "journal-1.jsonl", tmp_path)
    monkeypatch.setitem(sys.modules, "privtune.leakage.optimiser", None)
    trials = pt.pareto_search(None, SPACE, trials=13, budgets=(1, 9), journal=journal).trials
    assert trials.error.tolist() == [bowl(row, row.budget)[0] for _, row in trials.iterrows()]


def test_a_bug_in_the_objective_stops_the_search_and_loses_nothing(tmp_path):
    answers = [(1.0, 2.0)] * 3
    with pytest.raises(IndexError):
        pt.pareto_search(lambda *_: answers.pop(), SPACE, trials=5, journal=tmp_path / "j")
    assert pt.pareto_search(bowl, SPACE, trials=5, journal=tmp_path / "j").trials.risk.eq(2).sum() == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "other seed"),
        ({"space": SPACE | {"waste": (0.0, 2.0)}}, "other space"),
        ({"space": {}}, "is empty"),
        ({"space": {"budget": (0, 1)}}, "names of their own"),
        ({"budgets": (9, 1)}, "least and the greatest"),
        ({"objective": lambda *_: {"loss": 1}}, "a number for each of"),
    ],
)
@pytest.mark.filterwarnings("ignore:No trial has reached")
def test_bad_input_leaves_the_journal_alone(tmp_path, change, message):
    settings = {"objective": bowl, "space": SPACE, "trials": 2, "journal": tmp_path / "j"}
    pt.pareto_search(**settings)
    before = (tmp_path / "j").read_text()
    with pytest.raises(pt.InputError, match=message):
        pt.pareto_search(**settings | {"trials": 3} | change)
    assert (tmp_path / "j").read_text() == before


def test_another_file_is_not_taken_for_a_journal(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(pt.InputError, match="not a search's journal"):
        pt.pareto_search(bowl, SPACE, trials=2, journal=tmp_path / "notes")


def test_an_empty_front_is_said_aloud_and_has_nothing_to_pick():
    with pytest.warns(UserWarning, match="No trial has reached the full budget of 120"):
        study = pt.pareto_search(bowl, SPACE, trials=3)
    with pytest.raises(pt.InputError, match="Run more trials"):
        study.pick()


@pytest.mark.filterwarnings("ignore:No trial has reached")
@pytest.mark.parametrize(("budgets", "eta"), [((1, 243), 3), ((1, 1000), 10), ((0.1, 0.3), 3), ((4, 4), 3)])
def test_a_ratio_that_is_a_power_starts_at_the_least_budget(budgets, eta):
    assert pt.pareto_search(bowl, SPACE, 1, budgets, eta=eta).trials.budget[0] == pytest.approx(budgets[0])


@pytest.mark.filterwarnings("ignore:No trial has reached")
def test_a_journal_that_began_a_rung_higher_goes_on_from_there(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("privtune.leakage.pareto._least", lambda budget, *_: budget)
        pt.pareto_search(bowl, SPACE, 1, (1, 243), journal=tmp_path / "journal")
    assert pt.pareto_search(bowl, SPACE, 2, (1, 243), journal=tmp_path / "journal").trials.budget.tolist() == [3, 3]


def test_a_study_picks_by_its_rule_and_plots_itself():
    costs = {"a": (0.12, 0.3), "b": (0.13, 0.2), "c": (0.2, 0.05), "d": (0.3, 0.3)}
    study = pt.pareto_search(lambda config, _: costs[config["name"]], {"name": list(costs)}, 4, budgets=(1, 1))
    picks = [study.pick(0), study.pick(), study.pick(1), study.pick(at_most={"risk": 0.1})]
    assert [pick.configuration for pick in picks] == [{"name": name} for name in "abcc"]
    assert picks[1].costs == {"error": 0.13, "risk": 0.2}
    assert picks[1].rule == "the least risk within 0.01 of the least error"
    with pytest.raises(pt.InputError, match=r"the least is 0\.05"):
        study.pick(at_most={"risk": 0.01})
    ax = study.plot(Figure().subplots(), picks[1])
    assert ax.lines[0].get_xydata().tolist() == [list(costs[name]) for name in "abc"]
    assert ax.collections[1].get_offsets().tolist() == [[0.13, 0.2]]
