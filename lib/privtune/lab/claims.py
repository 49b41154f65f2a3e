"""Claims, the rules that judge them, and claims.csv."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from filelock import FileLock

from privtune.errors import InputError
from privtune.files import write_atomically
from privtune.lab.intervals import Estimate
from privtune.lab.summary import SCALES, read_scales, results_page, wording
from privtune.lab.tables import as_csv, from_csv

COLUMNS = ["id", "notebook", "claim", "paper", "ours", "low", "high", "verdict", "key", "headline", "control"]
HEADLINES_EACH = 8  # the most that a paper, or our own work, may have. Each one's interval is widened for that many.


@dataclass(frozen=True)
class Rule:
    """A claim holds if its whole interval lies strictly between `low` and `high`, and fails if none of it does."""

    low: float = -math.inf
    high: float = math.inf

    def verdict(self, estimate: Estimate) -> str:
        if self.low < estimate.low and estimate.high < self.high:
            return "holds"
        return "fails" if estimate.high <= self.low or estimate.low >= self.high else "unclear"

    @classmethod
    def in_text(cls, claim: str) -> "Rule":
        """The rule that a row of claims.csv states."""
        kind, *words = claim.rpartition(". Rule: ")[2].partition(";")[0].partition(" (")[0].rstrip(".").split()
        ends = [float(word) for word in words if word != "and"]
        return cls(high=ends[0]) if kind == "below" else cls(*ends)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"above {self.low:g}"
        return f"below {self.high:g}" if self.low == -math.inf else f"between {self.low:g} and {self.high:g}"


def above(threshold: float) -> Rule:
    return Rule(low=threshold)


def below(threshold: float) -> Rule:
    return Rule(high=threshold)


def within(margin: float) -> Rule:
    """A claim of no difference."""
    return Rule(-margin, margin)


def default_key(result: str, text: str) -> str:
    """The key of a claim that names none."""
    return "-".join([result, *wording(text).lower().split()])


def write_claims(folder: Path, profile: str, notebook: str, claims: pd.DataFrame, scale: str = "") -> None:
    """Replace one notebook's rows in the folder's claims.csv, and write its README from that file."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "claims.csv"
    with FileLock(folder / ".claims.lock"):
        if path.exists():
            stored = read_claims(path)
            claims = pd.concat([stored[stored.notebook != notebook], claims]).sort_values("notebook", kind="stable")
        scales = dict(sorted((read_scales(folder) | {notebook: scale}).items()))
        write_atomically(folder / SCALES, json.dumps({"format": 1, "scales": scales}, indent=1) + "\n")
        write_atomically(path, as_csv(claims))
        write_atomically(folder / "README.md", results_page(claims, profile, folder))


def read_claims(path: Path) -> pd.DataFrame:
    """The rows of a claims.csv, as text. The columns are its version: the first had only eight."""
    try:
        claims = from_csv(path.read_text("utf-8-sig"))
        if "key" not in claims:
            keys = [default_key(row["id"], row["claim"]) for row in claims.to_dict("records")]
            claims = claims.assign(key=keys, headline="", control="")
        return claims[COLUMNS]
    except (KeyError, ValueError):
        raise InputError(
            f"{path} does not have the columns {', '.join(COLUMNS)}. Move it away: the notebooks write it again "
            "from their records."
        ) from None
