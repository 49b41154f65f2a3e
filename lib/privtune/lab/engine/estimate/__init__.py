"""`privtune run --estimate`: what each notebook would take from scratch, with one worker on this device."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import psutil

from privtune import data
from privtune.devices import resolve_device
from privtune.lab.engine.estimate import feedback, leakage
from privtune.lab.engine.estimate.cost import Cost
from privtune.lab.engine.options import Options
from privtune.lab.engine.workers import one_thread
from privtune.lab.sizes import read_sizes

WORK = {
    "01": feedback.toy,
    "02": feedback.adult,
    "03": feedback.fairness,
    "04": feedback.amazon,
    "05": feedback.cifar,
    "06": feedback.ablations,
    "07": leakage.adversaries,
    "08": leakage.search,
    "09": leakage.defences,
    "10": leakage.hyperparameters,
    "11": leakage.second_network,
    "12": leakage.celeba,
    "13": feedback.guided,
    "14": leakage.stronger,
}
# Roughly, in gigabytes. VisDA-C is downloaded by hand.
DOWNLOADS = {"adult": 0.001, "amazon": 0.4, "cifar10": 0.15, "cifar10c": 2.9, "fairface": 0.6, "celeba": 1.4}


def costs(notebooks: list[Path], options: Options) -> Iterator[tuple[str, Cost]]:
    """Each notebook's cost. Work that several share counts for the first of them."""
    device, counted = resolve_device(options.device), set()
    for path in notebooks:
        if work := WORK.get(path.stem[:2]):
            size = SimpleNamespace(profile=options.profile, **read_sizes(path, options.profile))
            with one_thread():
                parts = dict(work(size, device))
            if "VisDA-C" in parts and not data.is_present("visda", options.data):
                del parts["VisDA-C"]
            yield path.stem, sum((cost for name, cost in parts.items() if name not in counted), Cost())
            counted |= set(parts)


def report(notebooks: list[Path], options: Options) -> Iterator[str]:
    """The lines of the table, each as soon as it is measured."""
    python, total = psutil.Process().memory_info().rss, Cost()
    stand_ins = options.profile == "quick" and options.data is None

    def line(name: str, cost: Cost, names: frozenset[str]) -> str:
        missing = [] if stand_ins else sorted(each for each in names if not data.is_present(each, options.data))
        download = sum(DOWNLOADS[each] for each in missing)
        numbers = (
            f"{cost.seconds / 3600:9.3f}{(python + cost.memory) / 1e9:11.1f}{cost.disk / 1e9:9.2f}{download:13.2f}"
        )
        return f"{name:<30}{numbers}  {', '.join(missing)}".rstrip()

    yield f"The {options.profile} profile from scratch, with one worker on {resolve_device(options.device)}."
    yield "Work that notebooks share counts for the first of them. Expect to be off by up to a factor of two.\n"
    yield f"{'notebook':<30}{'hours':>9}{'memory GB':>11}{'disk GB':>9}{'download GB':>13}"
    for name, cost in costs(notebooks, options):
        yield line(name, cost, cost.data - total.data)
        total += cost
    yield line("all", total, total.data)
