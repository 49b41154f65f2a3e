"""`Lab`: the one object through which a notebook gets data and records, and puts out its results."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from math import isnan
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from privtune.data import data_root, reader
from privtune.devices import resolve_device
from privtune.errors import InputError, VerificationFailed
from privtune.lab.claims import COLUMNS, HEADLINES_EACH, Rule, default_key, write_claims
from privtune.lab.engine.experiments import Experiments
from privtune.lab.engine.options import PROFILES, Options, notebooks_folder
from privtune.lab.engine.records import decode
from privtune.lab.engine.units import UnitFunction, make_units
from privtune.lab.figures import headed, pin_legends, save_figure, use_style
from privtune.lab.handles import DataHandle, Weights
from privtune.lab.intervals import Estimate
from privtune.lab.sizes import Sizes
from privtune.lab.summary import claims_markdown
from privtune.lab.tables import formatted, markdown, save_table

Folds = dict[str, list[str]]


def _fold(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{content}\n\n</details>"


class Lab:
    """Serves the notebook called `name`. `options` are the fields of `Options`.

    A copy of a notebook that still has the original's `name` reads the original's records. It is listed under its
    file's name, which also goes in front of its results' ids, so that it overwrites none of the original's.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self.name, self.options = name, Options(**options)
        self.profile = self.options.profile
        self._experiments = Experiments(self.options)
        # Verification reports on a results folder and leaves its figures, tables and claims alone.
        self._out = None if self.options.verify else self._experiments.store.writable
        self._claims: dict[str, dict[str, str]] = {}
        self._stand_in, self._scale = False, ""
        is_copy = self.options.notebook not in ("", name) and (notebooks_folder() / f"{name}.ipynb").exists()
        self._listed_as, self._prefix = (self.options.notebook, f"{self.options.notebook}-") if is_copy else (name, "")
        use_style()
        # Live examples are too small to gain from threads, which slow them many times over on a busy machine.
        torch.set_num_threads(1)

    def sizes(self, kind: type[Sizes] | None = None, /, **changes: Any) -> Any:
        """This profile's sizes of that `kind`, checked and shown as a table.

        `changes` replace single sizes, as in `seeds=5`, or in one profile alone, as in `quick={"seeds": 2}`.
        Without a `kind`, the sizes are those under this profile's name, unchecked.
        """
        if kind is None:
            return SimpleNamespace(**changes[self.profile])
        everywhere = {name: value for name, value in changes.items() if name not in PROFILES}
        sizes = kind.of(self.profile, **changes.get(self.profile, {}) | everywhere)
        self._scale = sizes.SCALE.format(**dict(sizes))
        display(Markdown(markdown(sizes.table())))
        return sizes

    @property
    def device(self) -> torch.device:
        """For work in a cell. With a scheduler, --device is the workers', and this machine may not have it."""
        return resolve_device("cpu" if self.options.scheduler else self.options.device)

    def seeds(self, count: int) -> list[int]:
        """`count` seeds, none of which another value of --seed would give."""
        return [1000 * self.options.seed + index for index in range(count)]

    def dataset(self, name: str, **options: Any) -> DataHandle:
        """A handle to pass to units. It is the stand-in only in the quick profile, with no data folder given."""
        reader(name)
        stand_in = self.profile == "quick" and self.options.data is None
        handle = DataHandle(name, None if stand_in else data_root(self.options.data), tuple(sorted(options.items())))
        self._stand_in |= stand_in
        if stand_in:
            print(f"{name}: stand-in data, which exercises the code and says nothing about the paper.")
        elif handle.is_present():
            print(f"{name}: real data, fingerprint {handle.load().fingerprint}.")
        else:
            print(f"{name}: not in the data folder. Stored records need no data; computing a new one does.")
        return handle

    def run(
        self,
        function: UnitFunction,
        calls: list[dict[str, Any]] | None = None,
        /,
        *,
        publish: bool = False,
        **fixed: Any,
    ) -> pd.DataFrame:
        """A row of arguments and results for each of `calls`, from stored records where there are some.

        `fixed` arguments go to every call. With `publish`, returned weights are kept beside the records
        instead of in the cache.
        """
        if calls is not None and not calls:
            raise InputError(f"There are no calls of {function.__name__} to run. Check for an empty list of settings.")
        units = make_units(function, [fixed | call for call in calls or [{}]], self.name)
        records = self._experiments.records(units, publish=publish)
        table = pd.DataFrame([u.arguments | decode(r.result) for u, r in zip(units, records, strict=True)])
        return table.assign(weights=table.weights.map(Weights, "ignore")) if "weights" in table else table

    def weights(self, weights: Weights) -> Weights:
        """The handle with its file, for use in a cell rather than in a unit."""
        return self._experiments.with_files([weights])[0]

    def figure(self, name: str, figure: Figure, note: str = "", title: str = "") -> None:
        """Save `figure` as the result `name`, with `title` over it, and `note` and any caveat under it."""
        if title:
            headed(figure, title)
        if footer := ". ".join(text for text in (note, self._caveat) if text):
            figure.text(0.0, -0.01, footer, va="top", size="small", color="0.35")
        pin_legends(figure)
        if self._out:
            save_figure(figure, self._out, self._prefix + name)

    def table(
        self, table: pd.DataFrame, name: str | None = None, decimals: int = 2, *, folded: Folds | None = None
    ) -> None:
        """Show `table`, and save it as the result `name` if one is given.

        A large one can be `folded` into parts that open on a click: each has a title, and the columns that it shows.
        """
        labels = [str(each) for each in table.index.names if each]
        table = formatted(table, decimals)
        if self._caveat:
            table = table.assign(note=self._caveat)
        if name and self._out:
            save_table(table, self._out, self._prefix + name)
        parts = [_fold(title, markdown(table[labels + columns])) for title, columns in (folded or {}).items()]
        self.say("\n\n".join(parts) or markdown(table))

    def say(self, text: str) -> None:
        """Show prose whose numbers come from code."""
        display(Markdown(text))

    def show(self, *functions: Callable[..., Any], folded: Sequence[Callable[..., Any]] = ()) -> None:
        """Show the source of shared units, as it runs. That of the `folded` ones opens on a click."""

        def code(function: Callable[..., Any]) -> str:
            return f"```python\n{textwrap.dedent(inspect.getsource(function))}```"

        closed = [_fold(f"The source of <code>{each.__qualname__}</code>", code(each)) for each in folded]
        self.say("\n\n".join([*map(code, functions), *closed]))

    def check(self, usual: Any, otherwise: str) -> None:
        """Check a live example. A reader who changed it gets a note, which nbval does not expect; a run fails."""
        if not usual and self.options.out:
            raise VerificationFailed(f"A live example of {self.name} did not give its usual result: {otherwise}.")
        if not usual:
            self.say(f"*This is not the example's usual result: {otherwise}. That is fine if you changed it.*")

    def claim(
        self,
        result: str,
        text: str,
        estimate: Estimate | None,
        rule: Rule,
        paper: str = "",
        *,
        key: str = "",
        headline: bool = False,
        control: str = "",
    ) -> str:
        """Judge a claim about `result`, and return its `key`, which names it for good.

        `control` is the key of an earlier claim that the effect had room. Unless that holds, this one is `untestable`.
        A `headline` gets a wider interval. Without an estimate, or in the quick profile, a claim is `not run`.
        """
        if control and control not in self._claims:
            raise InputError(f"The control '{control}' is not the key of a claim so far. Make that claim first.")
        how = f"Rule: {rule}" + (f"; interval over {estimate.over}" if estimate else "")
        if estimate and headline:
            estimate, how = estimate.among(HEADLINES_EACH), f"{how}, widened for {HEADLINES_EACH} headlines"
        if estimate is None or self.profile == "quick":
            verdict = "not run"
        elif control and self._claims[control]["verdict"] != "holds":
            verdict = "untestable"
        else:
            verdict = rule.verdict(estimate)
        values = (estimate.value, estimate.low, estimate.high) if estimate and not isnan(estimate.value) else ()
        numbers = [f"{round(x, 6) + 0.0:.3g}" for x in values] or [""] * 3
        claim = f"{text}. {how}." + (f" ({self._caveat})" if self._caveat else "")
        key = key or default_key(result, text)
        marks = [self._prefix + key, "yes" if headline else "", control and self._prefix + control]
        row = [self._prefix + result, self._listed_as, claim, paper, *numbers, verdict, *marks]
        self._claims[key] = dict(zip(COLUMNS, row, strict=True))
        return key

    def finish(self) -> None:
        """Show and save the claims, stop the workers, and raise if verification found a problem."""
        self._experiments.finish(self.name)
        claims = pd.DataFrame(list(self._claims.values()), columns=COLUMNS)
        if self._out:
            write_claims(self._out, self.profile, self._listed_as, claims, self._scale)
        display(Markdown(claims_markdown(claims)))
        if problems := self._experiments.problems:
            raise VerificationFailed("\n".join([*problems, "Run again with --fresh to replace these records."]))

    @property
    def _caveat(self) -> str:
        return "stand-in data" if self._stand_in else "quick profile" if self.profile == "quick" else ""
