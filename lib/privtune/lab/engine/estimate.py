"""`privtune run --estimate`: rehearse each notebook in a scratch folder, and add up the costs of its units."""

import io
import json
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

from privtune.lab.engine.costs import LEDGER
from privtune.lab.engine.options import Options
from privtune.lab.engine.runner import environment, run_notebook

# Roughly, in gigabytes. VisDA-C is downloaded by hand.
DOWNLOADS = {"adult": 0.001, "amazon": 0.4, "cifar10": 0.15, "cifar10c": 2.9, "fairface": 0.6, "celeba": 1.4}

_HEAD = """The {profile} profile from scratch, with one worker. Work that notebooks share counts for the first of them.
Hours are those of the processors that made the records, and yours may take several times as long. Scaled hours
give only an order of magnitude. Memory and disk err low: allow three and four times as much.
"""


@dataclass
class Cost:
    """Seconds, peak bytes of memory, bytes left on disk, and the data sets to be fetched."""

    seconds: float = 0.0
    memory: float = 0.0
    disk: float = 0.0
    data: set[str] = field(default_factory=set)

    def add(self, other: "Cost") -> None:
        self.seconds += other.seconds
        self.memory = max(self.memory, other.memory)
        self.disk += other.disk
        self.data |= other.data

    def line(self, name: str) -> str:
        hours = f"{self.seconds / 3600:,.{2 if self.seconds < 36000 else 0}f}"
        memory = f"{self.memory / 1e9:.1f}" if self.memory else "-"
        download = sum(DOWNLOADS.get(each, 0) for each in self.data)
        numbers = f"{hours:>9}{memory:>11}{self.disk / 1e9:9.2f}{download:13.2f}"
        return f"{name:<30}{numbers}  {', '.join(sorted(self.data))}".rstrip()


def report(notebooks: list[Path], options: Options) -> Iterator[str]:
    """The lines of the table, each as soon as its notebook has been rehearsed."""
    yield _HEAD.format(profile=options.profile)
    yield f"{'notebook':<30}{'hours':>9}{'memory GB':>11}{'disk GB':>9}{'download GB':>13}"
    total, counted = Cost(), set[str]()
    device = "auto" if options.scheduler else options.device
    with tempfile.TemporaryDirectory() as scratch:
        given = (options.profile, options.data, options.seed, device)
        rehearsal = Options(*given, out=options.out, estimate=scratch, run=uuid.uuid4().hex)
        for path in notebooks:
            cost, notes = _rehearse(path, rehearsal, counted)
            yield replace(cost, data=cost.data - total.data).line(path.stem)
            yield from (f"    {note}" for note in notes)
            total.add(cost)
    yield total.line("all")


def _rehearse(path: Path, options: Options, counted: set[str]) -> tuple[Cost, list[str]]:
    """The cost of the notebook's own cells and of its units that are not yet `counted`, and what is unsure."""
    ledger = options.folders()[1] / LEDGER
    ledger.write_text("")
    before = _bytes(ledger.parent)
    with (
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        environment(PRIVTUNE_OFFLINE="1", HF_HUB_OFFLINE="1"),
    ):
        outcome = run_notebook(path, options)
    units = [json.loads(line) for line in ledger.read_text().splitlines()]
    cost = Cost(outcome.seconds, disk=_bytes(ledger.parent) - before)
    for unit in units:
        seconds, disk = (0, 0) if unit["unit"] in counted else (unit["seconds"], unit["disk"])
        cost.add(Cost(seconds, unit["memory"], disk, set(unit["data"])))
        counted.add(unit["unit"])
    notes = []
    if scaled := sum(unit["scaled"] for unit in units):
        ignored = ", ".join(sorted({name for unit in units for name in unit["ignored"]}))
        notes.append(f"{scaled} of {len(units)} units are scaled from other records.")
        notes += [f"Not allowed for: the change in {ignored}."] if ignored else []
    if outcome.status != "ok":
        cause = outcome.message.partition(" (traceback in")[0].splitlines()[0]
        notes.append(f"Not estimated: whatever follows its first {len(units)} units. It stopped at {cause}")
    return cost, notes


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))
