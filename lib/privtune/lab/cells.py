"""The cells of a table of defences: their intervals, and claims about the table as a whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from privtune.lab.claims import Rule, above
from privtune.lab.intervals import Estimate, over_runs, with_row_variance
from privtune.lab.notebook import Lab

Pair = tuple[str, str]
Terms = dict[tuple[str, str], float]  # the weight of each (method, measure)
OVER = "seeds and reporting rows"


class Cells:
    """`rows` has one for each pair, method and seed, and `paper` is the paper's table. Diverged runs are left out."""

    def __init__(self, rows: pd.DataFrame, paper: pd.DataFrame | None = None) -> None:
        rows, self.paper = rows.dropna(subset="risk"), pd.DataFrame() if paper is None else paper
        self.rows = rows.assign(
            accuracy_variance=rows.accuracy * (1 - rows.accuracy) / rows["rows"],
            risk_variance=rows.risk_interval.map(_variance),
            floor_variance=rows.risk_interval.map(_variance),  # a risk too, on the same rows and classes
            audit_risk_variance=rows.audit_interval.map(_variance),
        )
        self.pairs: list[Pair] = list(dict.fromkeys(zip(rows.main, rows.private, strict=True)))

    def of(self, pair: Pair, method: str) -> pd.DataFrame:
        rows = self.rows
        return rows[(rows.main == pair[0]) & (rows.private == pair[1]) & (rows.method == method)].set_index("seed")

    def estimate(self, pair: Pair, terms: Terms) -> Estimate:
        """A weighted sum of terms in one pair of tasks."""
        return with_row_variance(*self._by_seed(pair, terms), OVER)

    def _by_seed(self, pair: Pair, terms: Terms) -> tuple[np.ndarray, float]:
        """The sum under each seed, and the variance that the reporting rows add.

        Where two methods chose one model, its terms are merged, and their row noise cancels. Records keep no single
        rows, so that of other terms counts as independent, and a difference errs wide.
        """
        merged: dict[tuple, tuple[float, pd.Series, float]] = {}
        for (method, measure), weight in terms.items():
            rows = self.of(pair, method)
            same = (measure, *rows[measure].items())
            before = merged[same][0] if same in merged else 0
            merged[same] = before + weight, rows[measure], rows[f"{measure}_variance"].mean()
        sums = pd.concat([weight * values for weight, values, _ in merged.values()], axis=1).dropna().sum(axis=1)
        return sums.to_numpy(), sum(weight**2 * variance for weight, _, variance in merged.values())

    def mean(self, terms: Terms) -> Estimate:
        """The mean of a weighted sum over the table. Pairs with one main task share their networks, and count as one.

        Pairs with one task in common share the luck of the rows too, so that averages out only over different tasks.
        """
        seeds, variances = zip(*(self._by_seed(pair, terms) for pair in self.pairs), strict=True)
        pairs = pd.DataFrame(self.pairs, columns=["main", "private"])
        by_main = pairs.assign(value=[each.mean() for each in seeds]).groupby("main").value.mean()
        row_variance = float(np.mean(variances)) / min(pairs.nunique())
        return with_row_variance(by_main.to_numpy(), row_variance, "main tasks and reporting rows")

    def gap(self, pair: Pair, measure: str, first: str, second: str) -> Estimate:
        """`first` minus `second`."""
        return self.estimate(pair, {(first, measure): 1, (second, measure): -1})

    def table(self, methods: Sequence[str]) -> pd.DataFrame:
        """A row for each pair and method, with the paper's values beside ours."""
        lines = {}
        for pair in self.pairs:
            for method in methods:
                rows = self.of(pair, method)
                collapsed = (rows.status == "collapsed").sum()
                marks = [f"collapsed in {collapsed} of {len(rows)}"] * bool(collapsed)
                lines[*pair, method] = {
                    "accuracy": f"{self.estimate(pair, {(method, 'accuracy'): 1}).clipped(0, 1):.3f}",
                    "paper's accuracy": self.paper.accuracy[method][pair],
                    "balanced": rows.balanced_accuracy.mean(),
                    "majority": rows.majority.mean(),
                    "risk": f"{self.estimate(pair, {(method, 'risk'): 1}):.3f}",
                    "paper's risk": self.paper.risk[method][pair],
                    "audit risk": rows.audit_risk.mean(),
                    "floor": rows.floor.mean(),
                    "remark": ", ".join(marks + ["not reached"] * (not rows.reached.all())) or "none",
                }
        return pd.DataFrame.from_dict(lines, "index").rename_axis(["main", "private", "method"])

    def show(self, lab: Lab, methods: Sequence[str], result: str) -> None:
        """Show each method's means over the pairs. The whole table is saved as `result`, and opens on a click."""
        by_pair = self.rows.groupby(["method", "main", "private"])[["accuracy", "risk", "audit_risk", "floor"]].mean()
        means = by_pair.groupby("method").mean().loc[list(methods)].rename(columns={"audit_risk": "audit risk"})
        for place, measure in ((1, "accuracy"), (3, "risk")):
            means.insert(place, f"paper's {measure}", self.paper[measure].loc[self.pairs].mean())
        lab.table(means, decimals=3)
        parts = {
            "Accuracy in each pair of tasks": ["accuracy", "paper's accuracy", "balanced", "majority"],
            "Risk in each pair of tasks": ["risk", "paper's risk", "audit risk", "floor", "remark"],
        }
        lab.table(self.table(methods), result, decimals=3, folded=parts)

    def claim(
        self, lab: Lab, result: str, text: str, gap: tuple[str, str, str], rule: Rule, least: int, **marks: Any
    ) -> None:
        """Claim that in at least `least` pairs a `gap` (measure, first, second) meets `rule`, here and in the paper."""
        measure, first, second = gap
        ours = count([self.gap(pair, *gap) for pair in self.pairs], rule)
        theirs = (self.paper[measure][first] - self.paper[measure][second]).round(6)
        met, enough = int(theirs.between(rule.low, rule.high, "neither").sum()), above(least - 0.5)
        quoted = f"{met} of {len(theirs)}, so it {enough.verdict(Estimate(met, met, met, ''))} there"
        lab.claim(
            result,
            f"{text} (pairs in which {first}'s {measure} minus {second}'s is {rule})",
            ours,
            enough,
            quoted,
            **marks,
        )

    def over_pairs(self, measure: str, first: str, second: str) -> Estimate:
        """The mean gap."""
        return self.mean({(first, measure): 1, (second, measure): -1})

    def room(self) -> Estimate:
        """How far the undefended risk lies above the floor."""
        return self.mean({("HPO", "risk"): 1, ("HPO", "floor"): -1})

    def only_quiet(self) -> Estimate:
        """Half of MO-HPO's cut, minus its cut under the audit. Above zero, the audit wins back most of the cut."""
        return self.mean(
            {("MO-HPO", "audit_risk"): 1, ("HPO", "audit_risk"): -1, ("MO-HPO", "risk"): -0.5, ("HPO", "risk"): 0.5}
        )

    def claim_mean(self, lab: Lab, result: str, text: str, gap: tuple[str, str, str], rule: Rule, **marks: Any) -> str:
        """Claim that the mean `gap` meets `rule`, and judge the paper's table alike. `marks` go to `lab.claim`."""
        measure, first, second = gap
        printed = self.paper[measure][first] - self.paper[measure][second]
        theirs = over_runs(printed, "main tasks", printed.index.get_level_values(0))
        quoted = f"{theirs:.3f}: {rule.verdict(theirs)} there"
        text = f"{text} ({first}'s {measure} minus {second}'s)"
        return lab.claim(result, text, self.over_pairs(*gap), rule, quoted, **marks)

    def claim_room(self, lab: Lab, result: str, key: str) -> str:
        """The control of a table: there is a leak to cut."""
        text = "Control: the undefended risk is 5 points above the floor"
        return lab.claim(result, text, self.room(), above(0.05), key=key)


def count(estimates: list[Estimate], rule: Rule) -> Estimate:
    """How many values meet `rule`. The bounds count those that surely do and those that may, by joint intervals."""

    def bounds(miss: float) -> tuple[float, float]:
        verdicts = [rule.verdict(Estimate(each.value, *each.at(miss / len(estimates)), "")) for each in estimates]
        return verdicts.count("holds"), len(verdicts) - verdicts.count("fails")

    return Estimate.of(sum(rule.low < each.value < rule.high for each in estimates), bounds, OVER)


def papers_table(pairs: Sequence[Pair], methods: Sequence[str], text: str) -> pd.DataFrame:
    """A table of the paper as it is printed: a line for each pair, with each method's accuracy and risk in turn."""
    columns = pd.MultiIndex.from_product([methods, ["accuracy", "risk"]]).swaplevel()
    values = np.array(text.split(), float).reshape(len(pairs), -1)
    return pd.DataFrame(values, pd.MultiIndex.from_tuples(pairs), columns)


def _variance(interval: Sequence[float]) -> float:
    return ((interval[1] - interval[0]) / 2 / 1.96) ** 2
