"""Every suggestion under "Things to try" is done as a reader would, and gives what its text or the lesson says."""

import linecache
import re
import warnings

import matplotlib.pyplot as plt
import nbformat
import pytest

from privtune.lab.engine import runner

PPS_01 = "run = pt.tune(pt.PPS(keys, sigma=1.0, step=1.0, batch_size=10, seed=0), holder)"
FOG = """
x = as_batch(corrupt(theirs.x, "fog")) / 255
renewed = pt.DataHolder(keys, x[:300], y[:300], batch_stats=100).finalize(keys.vector())
in_fog = 100 * (predict(renewed, x[300:]).argmax(1) != y[300:]).double().mean()
"""
FURTHER = """
further = pt.KeyParameters(keys.apply(run.theta), "norm")
ax = pt.tune(pt.LCPS(further), pt.DataHolder(further, x[:300], y[:300], budget=400, batch_stats=100)).plot()
"""
RECALL = "lambda outputs, labels: (outputs[labels == 1] > 0).float().mean()"
TENT = '"Tent": holder.finalize(pt.baselines.tent(keys, x[:300], epochs=10))'
MAIN = "main=np.where(rng.random(2000) < 0.8, private, 1 - private)"
COLLAPSE = '    if trade > 0.8:\n        raise pt.TrialFailed("collapsed")\n    return {"error"'
LONGER = """
before, objective = objective, lambda *trial: asked.append(trial) or before(*trial)
asked, space = [], {"trade": (0.0, 1.0), "waste": (0.0, 1.0)}
pt.pareto_search(objective, space, trials=66, budgets=(1, 9), seed=0, journal="search.jsonl")
"""
CHECK = "lab.check("

# For each suggestion in order: its edits, the text of the last cell to run, a new cell, and what must then be true.
SUGGESTIONS = {
    "00": [
        ({"budget=400": "budget=40"}, CHECK, "", "holder.spent == 40"),
        ({"weight_decay=0.1": "weight_decay=0.02"}, "did not hide", "", "reports[1].risk > 0.3"),
    ],
    "01": [
        ({"budget=400, digits=3": "budget=400, digits=1"}, CHECK, "", "after > before + 15"),
        ({PPS_01: PPS_01.replace("step=1.0", "step=100, antithetic=False, z_score=False")}, CHECK, "", "after < 90"),
    ],
    "02": [
        (
            {"pt.PPS(keys, sigma=0.1, step=0.03,": "pt.RandomSearch(keys, sigma=0.1,"},
            CHECK,
            "",
            "curve[-1] > curve[0]",
        ),
        (
            {
                "lab.sizes(CensusSizes)": "lab.sizes(CensusSizes, queries=5000)",
                'profile = "laptop"': 'profile = "quick"',
            },
            '"feedback-fig3a"',
            "",
            "methods.steps.iloc[-1] == [0] and max(methods.steps.str[-1]) == 5000",
        ),
    ],
    "03": [
        ({"weights=(1, 0.8)": "weights=(0, 1)"}, CHECK, "", "-parity[-1] < 0.02 and accuracy[-1] < accuracy[0]"),
        (
            {'"demographic_parity"]': f'"demographic_parity", {RECALL}]', "weights=(1, 0.8)": "weights=(1, 0.8, 0.2)"},
            CHECK,
            "",
            "holder.spent == 1000",
        ),
    ],
    "04": [
        ({"width=4,": "width=64,"}, CHECK, "", "len(keys) == 22 * 64"),
        ({'20, "good")': '20, "bad")'}, CHECK, "", "curve[-1] < curve[0] + 5"),
    ],
    "05": [
        ({'"contrast"': '"brightness"'}, CHECK, FOG, 'error["BN"] < error["INI"] - 2 and in_fog > 40'),
        (
            {'"LCPS": holder.finalize(run.theta)': f'"LCPS": holder.finalize(run.theta), {TENT}'},
            CHECK,
            "",
            "len(error) == 4",
        ),
    ],
    "06": [
        ({"divisor=4,": "divisor=4, beta=1,"}, CHECK, "", "search.queries[2] < 200"),
        ({"[0.02, 0.02, 1.0, 0.02]": "[0.5, 0.5, 1.0, 0.5]"}, CHECK, "", "sum(search.queries) == 400"),
    ],
    "07": [
        (
            {"+= 2 * private\n": '+= 2 * private\nplanted["a shift"][:, 0] *= 0.001\n'},
            CHECK,
            "",
            'reports["a shift"].risk > 0.28',
        ),
        ({"private, seed=0)": f"private, {MAIN}, seed=0)"}, CHECK, "", '0.25 < reports["no leak"].floor < 0.35'),
    ],
    "08": [
        ({'    return {"error"': COLLAPSE}, CHECK, "", '"collapsed" in set(study.trials.status)'),
        ({"(1, 9), seed=0)": '(1, 9), seed=0, journal="search.jsonl")'}, CHECK, LONGER, "len(asked) == 22"),
    ],
    "09": [
        ({"12 * main": "3 * main", "3 * private": "12 * private"}, CHECK, "", "found.DP.private > 0.4 > found.DP.main"),
        (
            {"DP(0.5, 1)": "DP(0.5, 2)", "    labels = Examples": "    z *= 100\n    labels = Examples"},
            CHECK,
            "",
            "found.DP.private > 0.35 > found.Noisy.private",
        ),
    ],
    "10": [
        (
            {"(made_up.accuracy - 0.5)": "(made_up.accuracy - 0.5) - 0.01 * made_up.log_rate"},
            CHECK,
            "",
            "fair.high < 0",
        ),
        (
            {},
            "six = dict(",
            'found = [with_risk(six["gender", "race"], "log_rate", each) for each in ("probe_race", "risk")]',
            'found[0]["all"].value != found[1]["all"].value',
        ),
    ],
    "11": [
        ({"epsilon=1.2": "epsilon=0.1"}, CHECK, "", 'spectra["after DP"][7] > 2 * spectra["before"][0]'),
        ({}, "rows = defended_models(", 'fig = trade_offs(rows, METHODS, "audit_risk")', "len(fig.axes) == 6"),
    ],
    "12": [
        ({"0.2, 0.05)": "0.2, 0.2)"}, CHECK, "", "abs(found.risk) < 0.04"),
        ({"0, 0.1, (6000": "0, 2, (6000"}, CHECK, "", "found.risk < found.floor - 0.05"),
    ],
    "13": [
        ({'    "negative": lambda images: 255 - images,\n': ""}, CHECK, "", 'error["Guided"] > 50'),
        ({}, CHECK, FURTHER, "len(ax.lines) > 0"),
    ],
    "14": [
        ({"    z[:, 1] *= 1 + 3 * private\n": ""}, CHECK, "", 'risks["after LEACE"].max() < 0.12'),
        ({"2 * private\n": "2 * private\n    z[:, 0] *= 1e-4\n"}, CHECK, "", 'risks["as it is"].probe > 0.28'),
    ],
    "15": [
        ({"digits=3)": "digits=2)"}, "before, after =", "", "restarted.bits < 8000"),
        ({"digits=3)": "digits=3, epsilon=3)"}, "before, after =", "", "2.9 < restarted.epsilon_spent <= 3"),
        (
            {"\nx = grey": "\nink[digits.target[order] < 3] = 1\nx = grey"},
            "report = audited(",
            "",
            "report.floor > 0.1",
        ),
    ],
    "16": [
        ({"[0.4, 0.9, 0.5]": "[0.4, 0.9, 0.5, 0.6]"}, CHECK, "", 'verdicts["it gains"] == "holds"'),
        ({}, CHECK, 'failed = claims[claims.verdict == "fails"]', "len(failed) > 0"),
    ],
    "17": [
        ({"0.001": "0.3"}, CHECK, "", "found.min(axis=None) > 0.35"),
        ({"0.1 * torch": "0.0001 * torch"}, CHECK, "", 'found["quiet, with noise"]["pt.audit"] > 0.4'),
    ],
    "18": [
        ({'runs, "log_decay"': 'runs, "batch_size"'}, CHECK, "", "learnt.low < 0 < learnt.high"),
        ({'strict = searches["Linear"]': 'strict = searches["all"]'}, "lab.finish()", "", "len(strict) == 16"),
    ],
    "19": [
        ({"digits=3)  # the": "digits=2)  # the"}, CHECK, "", '(asked.guess == "absent").all()'),
        ({"digits=3)  # the": "epsilon=1.0)  # the"}, CHECK, "", "(asked.truth == asked.guess).mean() < 0.45"),
    ],
    "20": [
        ({"0.17, 0.06": "0.1, 0.06"}, CHECK, "", "1 < shown.mean() < 4"),
        ({"0.17, 0.06": "0.17, 0.12"}, CHECK, "", "shown[3] < shown[12] < 60"),
    ],
}
NOTEBOOKS = {path.stem[:2]: nbformat.read(path, 4).cells for path in runner.select(None)}


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_each_suggestion_is_listed_here(notebook):
    written = NOTEBOOKS[notebook][-1].source.partition("## Things to try")[2]
    assert len(re.findall(r"^\d\. ", written, re.MULTILINE)) == len(SUGGESTIONS[notebook])


def run_edited(notebook, edits, last, new_cell, tmp_path, monkeypatch):
    """The names that are set by the edited cells, up to the one that holds `last`, and then by `new_cell`."""
    monkeypatch.chdir(tmp_path)
    cells = [cell.source for cell in NOTEBOOKS[notebook] if cell.cell_type == "code"]
    cells = cells[: next(number for number, cell in enumerate(cells) if last in cell) + 1]
    for old, new in edits.items():
        number = next(number for number, cell in enumerate(cells) if old in cell)
        cells[number] = cells[number].replace(old, new, 1)

    names = {"__name__": "__main__"}
    with plt.rc_context(), warnings.catch_warnings(action="ignore"):
        for number, source in enumerate([*cells, new_cell]):
            file = f"<{tmp_path.name} {number}>"  # a unit's record is named by its source
            monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
            exec(compile(source, file, "exec"), names)
    plt.close("all")
    return names


@pytest.mark.parametrize(
    ("notebook", "edits", "last", "new_cell", "outcome"),
    [
        pytest.param(notebook, *each, id=f"{notebook}-{number}")
        for notebook, listed in SUGGESTIONS.items()
        for number, each in enumerate(listed, 1)
    ],
)
def test_a_suggestion(notebook, edits, last, new_cell, outcome, tmp_path, monkeypatch):
    assert eval(outcome, run_edited(notebook, edits, last, new_cell, tmp_path, monkeypatch))


TABLE = """
architecture, source = lambda: nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 1)), "a table"
with seeded(0):
    model, x = architecture(), torch.randn(3, 400, 12)
public, support, holdout = (Part(rows, (rows[:, 0] > 0).long(), np.where(rows[:, 1] > 0, "f", "m")) for rows in x)
"""


def test_notebook_15_takes_a_model_of_other_inputs(tmp_path, monkeypatch):
    ours = next(cell.source for cell in NOTEBOOKS["15"] if cell.source.startswith("def architecture"))
    names = run_edited("15", {ours: TABLE}, "protected = LEACE()", "", tmp_path, monkeypatch)
    assert names["after"] > names["before"] + 0.1 and names["report"].outcome == "leak"
