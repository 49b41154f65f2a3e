"""The cells of a table of defences: their intervals over seeds and rows, and claims that count task pairs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from privtune.lab.claims import Rule, above
from privtune.lab.intervals import Estimate, over_runs, with_row_variance
from privtune.lab.notebook import Lab

Pair = tuple[str, str]
OVER = "seeds and reporting rows"


class Cells:
    """`rows` has one for each pair, method and seed, and `paper` is the paper's table. Diverged runs are left out."""

    def __init__(self, rows: pd.DataFrame, paper: pd.DataFrame | None = None) -> None:
        rows, self.paper = rows.dropna(subset="risk"), pd.DataFrame() if paper is None else paper
        self.rows = rows.assign(
            accuracy_variance=rows.accuracy * (1 - rows.accuracy) / rows["rows"],
            risk_variance=rows.risk_interval.map(_variance),
            audit_risk_variance=rows.audit_interval.map(_variance),
        )
        self.pairs: list[Pair] = list(dict.fromkeys(zip(rows.main, rows.private, strict=True)))

    def of(self, pair: Pair, method: str) -> pd.DataFrame:
        rows = self.rows
        return rows[(rows.main == pair[0]) & (rows.private == pair[1]) & (rows.method == method)].set_index("seed")

    def estimate(self, pair: Pair, terms: dict[tuple[str, str], float]) -> Estimate:
        """A weighted sum of (method, measure) terms, paired by seed.

        The terms' row noise counts as independent. On shared rows it partly cancels, so a difference errs wide.
        """
        parts = [(weight, self.of(pair, method), measure) for (method, measure), weight in terms.items()]
        values = pd.concat([weight * rows[measure] for weight, rows, measure in parts], axis=1).dropna().sum(axis=1)
        variance = sum(weight**2 * rows[f"{measure}_variance"].mean() for weight, rows, measure in parts)
        return with_row_variance(values.to_numpy(), variance, OVER)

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

    def claim(self, lab: Lab, result: str, text: str, gap: tuple[str, str, str], rule: Rule, least: int) -> None:
        """Claim that in at least `least` pairs a `gap` (measure, first, second) meets `rule`, here and in the paper."""
        measure, first, second = gap
        ours = count([self.gap(pair, *gap) for pair in self.pairs], rule)
        theirs = (self.paper[measure][first] - self.paper[measure][second]).round(6)
        met, enough = int(theirs.between(rule.low, rule.high, "neither").sum()), above(least - 0.5)
        quoted = f"{met} of {len(theirs)}, so it {enough.verdict(Estimate(met, met, met, ''))} there"
        lab.claim(
            result, f"{text} (pairs in which {first}'s {measure} minus {second}'s is {rule})", ours, enough, quoted
        )

    def over_pairs(self, measure: str, first: str, second: str) -> Estimate:
        """The mean gap, with each pair as one run."""
        return over_runs([self.gap(pair, measure, first, second).value for pair in self.pairs], "task pairs")


def count(estimates: list[Estimate], rule: Rule) -> Estimate:
    """How many values meet `rule`. The bounds count those whose intervals surely do, and those that may."""
    verdicts = [rule.verdict(each) for each in estimates]
    met = sum(rule.low < each.value < rule.high for each in estimates)
    return Estimate(met, verdicts.count("holds"), len(verdicts) - verdicts.count("fails"), OVER)


def papers_table(pairs: Sequence[Pair], methods: Sequence[str], text: str) -> pd.DataFrame:
    """A table of the paper as it is printed: a line for each pair, with each method's accuracy and risk in turn."""
    columns = pd.MultiIndex.from_product([methods, ["accuracy", "risk"]]).swaplevel()
    values = np.array(text.split(), float).reshape(len(pairs), -1)
    return pd.DataFrame(values, pd.MultiIndex.from_tuples(pairs), columns)


def _variance(interval: Sequence[float]) -> float:
    return ((interval[1] - interval[0]) / 2 / 1.96) ** 2
