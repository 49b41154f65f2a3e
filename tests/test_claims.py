import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

from conftest import ROOT
from privtune import InputError
from privtune.errors import VerificationFailed
from privtune.lab import Lab, above, below, within
from privtune.lab.cells import Cells
from privtune.lab.claims import Rule, read_claims
from privtune.lab.correlations import TOO_FEW, by_configuration, correlation
from privtune.lab.figures import panels
from privtune.lab.intervals import Estimate, over_runs, paired_points, worst_of


@pytest.mark.parametrize(
    ("rule", "low", "high", "verdict"),
    [
        (above(0), 0.1, 2, "holds"),
        (above(0), -0.1, 2, "unclear"),
        (above(0), 0, 0, "fails"),
        (below(0), 0.1, 2, "fails"),
        (within(1), -0.9, 0.9, "holds"),
        (within(1), -2, 2, "unclear"),
        (within(1), -3, -1.1, "fails"),
        (above(0), np.nan, np.nan, "unclear"),
    ],
)
def test_verdicts(rule, low, high, verdict):
    assert rule.verdict(Estimate((low + high) / 2, low, high, "seeds")) == verdict


def test_over_runs_is_students_interval():
    estimate, expected = over_runs([1, 2, 6], "seeds"), stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected)
    assert above(0).verdict(over_runs([5], "seeds")) == "unclear"


def test_intervals_cover_the_truth_when_runs_share_their_rows():
    rng, covered, naive = np.random.default_rng(0), 0, 0
    for _ in range(150):
        # Some rows are luckier than others in every run, and some runs on every row.
        chance = 0.5 + rng.choice([-0.4, 0.4], 200) + rng.normal(0, 0.01, (8, 1))
        first = rng.random((8, 200)) < chance
        both, runs_only = (
            paired_points(first, np.zeros_like(first), "both"),
            over_runs(100 * first.mean(axis=1), "runs"),
        )
        covered, naive = covered + (both.low < 50 < both.high), naive + (runs_only.low < 50 < runs_only.high)
    assert covered >= 138 and naive < 110


def test_runs_of_one_group_count_as_one():
    first = np.repeat([[True] * 50, [False] * 50], 10, axis=0)
    apart, grouped = (paired_points(first, first & False, "x", groups=g) for g in (None, np.repeat([0, 1], 10)))
    assert apart.low > 0 > grouped.low


def test_the_worst_of_many_equal_runs_is_not_called_worse():
    differences = np.random.default_rng(0).normal(size=(15, 500))
    assert worst_of(differences, "rows").low < 0 < worst_of(differences, "rows").value
    differences[3] += 0.5
    assert worst_of(differences, "rows").low > 0


def test_each_notebook_replaces_only_its_own_claims(tmp_path):
    for notebook, value in (("02_b", 5), ("01_a", 5), ("02_b", -5)):
        lab = Lab(notebook, out=str(tmp_path))
        lab.claim(f"id-{notebook}", "It rises", Estimate(value, value - 1, value + 1, "seeds"), above(0), "1.0")
        lab.finish()
    claims = pd.read_csv(tmp_path / "claims.csv", dtype=str)
    assert ",".join(claims.columns) == "id,notebook,claim,paper,ours,low,high,verdict,key,headline,control"
    assert claims[["notebook", "paper", "verdict"]].to_numpy().tolist() == [
        ["01_a", "1.0", "holds"],
        ["02_b", "1.0", "fails"],
    ]
    assert "interval over seeds" in claims.claim[0]


def test_stand_ins_are_labelled_and_give_no_verdict(tmp_path):
    lab, (figure, _) = Lab("01_a", profile="quick", out=str(tmp_path)), panels()
    lab.dataset("adult")
    lab.figure("one", figure)
    lab.table(pd.DataFrame({"a_b": ["50%"]}), "two")
    lab.claim("one", "It rises", Estimate(5, 4, 6, "seeds"), above(0))
    lab.finish()
    assert [text.get_text() for text in figure.texts] == ["stand-in data"]
    assert "stand-in data" in (tmp_path / "tables" / "two.csv").read_text()
    assert r"50\% & stand-in data" in (tmp_path / "tables" / "two.tex").read_text()
    assert pd.read_csv(tmp_path / "claims.csv").verdict.tolist() == ["not run"]


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_a_saved_legend_covers_neither_title_nor_note_nor_axes(tmp_path, side):
    lab, (figure, ax), covered = Lab("01_a", out=str(tmp_path)), panels(), []
    ax.plot([0, 1], label="a label as wide as the title and the note")
    legend = figure.legend(loc=f"outside {side} left")
    lab.figure("one", figure, "A note under the figure", title="A title over the figure")

    def look(event):
        box = legend.get_window_extent(event.renderer)
        covered.append([each for each in (*figure.texts, ax) if box.overlaps(each.get_tightbbox(event.renderer))])

    figure.canvas.mpl_connect("draw_event", look)
    figure.savefig(tmp_path / "again.png", bbox_inches="tight")
    assert covered[-1] == []


def test_the_jackknife_fits_on_one_thread():
    def threads(_):
        return max(each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"])

    if not any("numpy" in each["filepath"] for each in threadpool_info()):
        pytest.skip("this NumPy brings no threaded BLAS")
    with threadpool_limits(2):
        assert by_configuration(threads, pd.DataFrame({"configuration": range(4)})).value == 1
        assert threads(None) == 2


def test_a_partial_correlation_removes_a_confounder_and_resamples_configurations():
    rng = np.random.default_rng(0)
    cause = rng.normal(size=60)
    trials = pd.DataFrame(
        {
            "configuration": range(60),
            "cause": cause,
            "a": cause + rng.normal(size=60),
            "b": cause + rng.normal(size=60),
        }
    )
    plain = correlation(trials, "a", "b")
    assert plain.value == pytest.approx(trials.a.corr(trials.b)) and plain.low > 0
    assert correlation(trials, "a", "b", ["cause"]).low < 0
    assert correlation(pd.concat([trials] * 3), "a", "b").low == pytest.approx(plain.low)
    assert correlation(trials.assign(a=1.0), "a", "b") is None


def test_too_few_usable_trials_are_unclear(tmp_path):
    lab = Lab("99_example", out=str(tmp_path))
    lab.claim("result", "It varies", TOO_FEW, above(0.05))
    lab.finish()
    assert read_claims(tmp_path / "claims.csv").loc[0, ["ours", "verdict"]].tolist() == ["", "unclear"]


def around(value):
    return Estimate(value, value - 1, value + 1, "seeds")


@pytest.mark.parametrize(
    ("room", "effect", "verdict"),
    [(5, -5, "fails"), (5, 5, "holds"), (0, -5, "untestable"), (-5, 5, "untestable"), (-5, 0, "untestable")],
)
def test_a_verdict_needs_a_control_that_holds(room, effect, verdict, tmp_path):
    lab = Lab("01_a", out=str(tmp_path))
    control = lab.claim("id", "There is room", around(room), above(0), key="room")
    lab.claim("id", "It rises", around(effect), above(0), key="rises", control=control)
    lab.finish()
    row = read_claims(tmp_path / "claims.csv").iloc[1]
    assert (row.key, row.control, row.verdict, row.ours) == ("rises", "room", verdict, str(effect))
    with pytest.raises(InputError, match="'rooom' is not the key"):
        lab.claim("id", "It rises", around(effect), above(0), control="rooom")


def test_a_headline_allows_for_the_others(tmp_path):
    lab, runs = Lab("01_a", out=str(tmp_path)), [1, 2, 3, 4]
    for key in ("detail", "headline"):
        lab.claim("feedback-x", "It rises", over_runs(runs, "seeds"), above(0), key=key, headline=key == "headline")
    lab.finish()
    claims = read_claims(tmp_path / "claims.csv")
    assert claims[["verdict", "headline"]].to_numpy().tolist() == [["holds", ""], ["unclear", "yes"]]
    assert float(claims.low[1]) == pytest.approx(stats.ttest_1samp(runs, 0).confidence_interval(1 - 0.05 / 8).low, 0.01)


def test_a_released_claims_file_opens_whole_and_takes_new_rows(tmp_path):
    released = shutil.copy(ROOT / "tests" / "formats" / "claims-1.csv", tmp_path / "claims.csv")
    before = pd.read_csv(released, dtype=str, keep_default_na=False)
    lab = Lab("99_new", out=str(tmp_path))
    lab.claim("id", "It rises", around(5), above(0))
    lab.finish()
    after = pd.read_csv(released, dtype=str, keep_default_na=False)
    assert before.shape == (3, 8) and after.iloc[:3, :8].equals(before) and after.key.nunique() == 4


def test_a_copy_of_a_notebook_is_listed_as_itself_and_overwrites_nothing(tmp_path):
    for file, value in (("02_adult", 5), ("20_mine", -5)):
        lab = Lab("02_adult", out=str(tmp_path), notebook=file)
        lab.table(pd.DataFrame({"a": [value]}), "feedback-fig3a")
        lab.claim("feedback-fig3a", "It rises", around(value), above(0), key="rises")
        lab.finish()
    claims = read_claims(tmp_path / "claims.csv")
    assert claims[["notebook", "key", "verdict"]].to_numpy().tolist() == [
        ["02_adult", "rises", "holds"],
        ["20_mine", "20_mine-rises", "fails"],
    ]
    assert pd.read_csv(tmp_path / "tables" / "feedback-fig3a.csv").a[0] == 5
    assert "## 20_mine\n\n[20_mine-feedback-fig3a (table)]" in (tmp_path / "README.md").read_text()


def test_two_methods_that_chose_one_model_differ_by_exactly_nothing():
    shared = {
        "main": "a",
        "private": "b",
        "accuracy": 0.9,
        "rows": 900,
        "risk_interval": [0, 1],
        "audit_interval": [0, 1],
    }
    rows = [shared | {"method": method, "seed": seed, "risk": seed / 9} for method in "xy" for seed in range(3)]
    gap = Cells(pd.DataFrame(rows)).gap(("a", "b"), "risk", "x", "y")
    assert (gap.low, gap.high) == (0, 0)


def test_a_live_check_stops_a_run_and_only_tells_a_reader(tmp_path, monkeypatch):
    reader, said = Lab("01_a"), []
    monkeypatch.setattr(reader, "say", said.append)
    reader.check(True, "unsaid")
    reader.check(False, "it stalled")
    assert len(said) == 1 and "it stalled" in said[0]
    with pytest.raises(VerificationFailed, match="it stalled"):
        Lab("01_a", out=str(tmp_path)).check(False, "it stalled")


@pytest.mark.parametrize("rule", [above(-0.05), below(1e-6), within(0.5)])
@pytest.mark.parametrize("estimate", [None, around(1)])
def test_a_rule_is_read_back_from_its_claim(rule, estimate, tmp_path):
    lab = Lab("01_a", profile="quick", out=str(tmp_path))
    lab.claim("id", "It rises (points)", estimate, rule)
    lab.finish()
    assert Rule.in_text(read_claims(tmp_path / "claims.csv").claim[0]) == rule
