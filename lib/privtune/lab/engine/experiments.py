"""Turn units into records: reuse those that are stored, compute the rest, or verify them."""

import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from privtune.errors import MissingData, VerificationFailed
from privtune.lab.engine import costs, locks, verify
from privtune.lab.engine.missing import for_a_reader
from privtune.lab.engine.options import Options
from privtune.lab.engine.records import Record, Store, read_record
from privtune.lab.engine.units import Unit
from privtune.lab.engine.workers import Workers
from privtune.lab.handles import Weights


class NoRecord(VerificationFailed):
    """A unit has not been computed, so there is nothing to verify."""


class Experiments:
    """The records of one notebook run. `problems` collects what verification finds."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.store = Store(*options.folders())
        self._run, self._workspace = options.run or uuid.uuid4().hex, self._choose_workspace()
        self.workers = Workers(options, self._workspace)
        self.problems: list[str] = []
        self._unchecked: dict[tuple[str, str], verify.Stored] = {}
        self._makers: dict[str, verify.Stored] = {}  # for each digest of weights, the slowest unit to return them
        self._proven: set[tuple[str, str]] = set()  # see `verify.what_differs`

    def records(self, units: list[Unit], *, publish: bool) -> list[Record]:
        if self.options.estimate:
            records = self._rehearsed(units)
        else:
            records = self._verified(units) if self.options.verify else self._completed(units, publish)
        for unit, record in zip(units, records, strict=True):
            if "weights" in record.result and verify.cpu_seconds(record) >= verify.cpu_seconds(self._maker(record)):
                self._makers[record.result["weights"]] = unit, record
        return records

    def with_files(self, weights: list[Weights]) -> list[Weights]:
        """The same handles with their files. Networks whose file is gone are trained again."""
        gone = list(dict.fromkeys(each.digest for each in weights if not self._file(each.digest)))
        if gone:
            print(f"Training {len(gone)} network(s) again, because their weights are not stored.")
            trained = self.workers.map(self._ready([self._makers[name][0] for name in gone]))
            for index, (new, content) in tqdm(trained, "training again", len(gone), unit="network", mininterval=2):
                self._compare_weights(self._makers[gone[index]][1], new)
                self.store.save_weights(gone[index], content or b"", publish=False)
        return [replace(each, path=self._file(each.digest)) for each in weights]

    def _compare_weights(self, old: Record, new: Record) -> None:
        if old.result.get("weights", "none") == new.result.get("weights"):
            self._proven.add(verify.arithmetic(old))

    def _maker(self, record: Record) -> Record:
        """The record of the unit that trained this one's network, which may only have read its checkpoint."""
        name = record.result.get("weights")
        return self._makers[name][1] if name in self._makers else record

    def _choose_workspace(self) -> Path:
        """The folder of units' checkpoints and journals. --verify must not resume from old ones."""
        cache = self.store.writable / "cache"
        if not self.options.verify:
            return cache / "work"
        if self.options.scheduler:  # its workers do not see this machine's temporary folder
            cache.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory(prefix="verify-", dir=cache if self.options.scheduler else None)
        return Path(self._scratch.name)

    def _file(self, name: str) -> Path | None:
        path = self.store.find_weights(name)
        try:
            if path:
                with safe_open(path, "pt"):
                    return path
        except SafetensorError:
            pass
        return None

    def _ready(self, units: list[Unit]) -> list[Unit]:
        """The units with their data on disk, their weights in files and, under --fresh, nothing to resume from."""
        if self.options.fresh and any(map(locks.uses_workspace, units)):
            locks.empty_once(self._workspace, self._run)
        self._load_data(units)
        needed = list({v: None for unit in units for v in unit.arguments.values() if isinstance(v, Weights)})
        files = dict(zip(needed, self.with_files(needed), strict=True))
        return [
            replace(unit, arguments={k: files[v] if isinstance(v, Weights) else v for k, v in unit.arguments.items()})
            for unit in units
        ]

    def _load_data(self, units: list[Unit]) -> None:
        users = {handle: each for each in units for handle in each.datasets}
        for handle, unit in users.items():
            try:
                handle.load()
            except MissingData as error:
                if self.options.out:
                    raise
                raise for_a_reader(error, unit, self.store) from None

    def _fingerprints(self, unit: Unit) -> dict[str, str] | None:
        """Those of the unit's data, or None where it is absent and the records must be taken on trust."""
        if all(handle.is_present() for handle in unit.datasets):
            return {handle.name: handle.load().fingerprint for handle in unit.datasets}
        return None

    def _from_this_run(self, record: Record) -> bool:
        return record.provenance.get("run") == self.options.run != ""

    def _completed(self, units: list[Unit], publish: bool) -> list[Record]:
        records: dict[str, Record] = {}
        missing: dict[str, Unit] = {}
        fingerprints = {tuple(unit.datasets): unit for unit in units}
        data = {handles: self._fingerprints(unit) for handles, unit in fingerprints.items()}
        for unit in units:
            record = self.store.find(unit, data[tuple(unit.datasets)])
            if not record or (self.options.fresh and not self._from_this_run(record)):
                missing[unit.key] = unit
            elif record.intact:
                records[unit.key] = record
            else:
                raise VerificationFailed(
                    f"The record {unit.name}/{unit.key}-{unit.source}.json was edited: its checksum is wrong. "
                    "Restore it, or delete it to have it computed again."
                )
        name, stored, todo = units[0].function.__name__, len(records), list(missing.values())
        if not self.options.fresh and any(self.store.find(unit, None) for unit in todo):
            print(f"{name}: the stored records come from other data, so they are kept but not used.")
        if todo:
            ready = self._ready(todo)
            with tqdm(desc=name, total=stored + len(todo), initial=stored, unit="unit", mininterval=2) as bar:
                for index, (record, weights) in self.workers.map(ready):
                    if weights:
                        self.store.save_weights(record.result["weights"], weights, publish=publish)
                    records[todo[index].key] = self.store.save(todo[index], record, replace=self.options.fresh)
                    bar.update()
            sys.stderr.flush()  # a kernel would otherwise send the bar's last newline after the report
        print(f"{name}: read {stored} stored record(s), computed {len(todo) or 'nothing'}.")
        return [records[unit.key] for unit in units]

    def _rehearsed(self, units: list[Unit]) -> list[Record]:
        """For --estimate. Only the units of `quick` are so small that they are computed."""
        if self.options.profile == "quick" and all(each.is_present() for unit in units for each in unit.datasets):
            self._completed(units, publish=False)
        return [costs.lend(unit, self.store, self.options) for unit in units]

    def _verified(self, units: list[Unit]) -> list[Record]:
        self._load_data(units)
        records, adoptable = [], {}
        for unit in units:
            record = self.store.find(unit, self._fingerprints(unit)) or self.store.find(unit, None)
            if not record and self.options.adopt and (earlier := self.store.earlier_version(unit)):
                record, adoptable[earlier] = read_record(earlier), unit
            if not record:
                raise NoRecord(
                    f"There is no record of {unit} to verify. Run without --verify to compute it or, if its "
                    "function was only refactored, with --verify --adopt."
                )
            records.append(record)
        stored = list(zip(units, records, strict=True))
        edited = [f"{unit}: the record was edited" for unit, record in stored if not record.intact]
        print(f"{units[0].function.__name__}: checked {len(units)} checksum(s): {len(edited) or 'no'} problem(s).")
        self.problems += edited
        if not adoptable:
            self._unchecked |= {(unit.name, unit.key): (unit, record) for unit, record in stored}
        # Nothing is adopted on the word of a sample that holds none of the records in question.
        elif self._recompute([each for each in stored if each[0] in adoptable.values()], "") and not edited:
            for earlier, unit in adoptable.items():
                self.store.adopt(unit, earlier)
            print(f"{units[0].function.__name__}: adopted {len(adoptable)}.")
        return records

    def finish(self, notebook: str) -> None:
        """Under --verify, recompute one sample from all of the notebook's units. Then stop the workers."""
        try:
            if self._unchecked:
                self._recompute(list(self._unchecked.values()), notebook)
        finally:
            self._unchecked = {}
            self.workers.close()

    def _recompute(self, stored: list[verify.Stored], salt: str) -> bool:
        """Whether a sample of `stored` computes to its records."""
        timed = [(unit, verify.from_scratch(record, self._maker(record))) for unit, record in stored]
        pool = [(*verify.opening(unit, record), self._retraining(unit)) for unit, record in timed]
        chosen, found = verify.samples(pool, f"{self.options.seed} {salt}"), []
        differing: set[str] = set()
        outcomes = self.workers.map(self._ready([unit for unit, _ in chosen]))
        pairs = [(*chosen[position], new) for position, (new, _) in outcomes]
        for _, old, new in pairs:
            self._compare_weights(old, new)
        for unit, old, new in pairs:
            differing.update(reasons := verify.what_differs(old, new, self._proven))
            found += [f"{unit}: {text}" for text in verify.mismatches(unit, old, new, stored if reasons else None)]
        names = ", ".join(sorted({unit.function.__name__ for unit, _ in chosen}))
        how = f", compared within their statistical spread (other {', '.join(sorted(differing))})" if differing else ""
        print(f"{names}: recomputed {len(chosen)} unit(s){how}: {len(found) or 'no'} problem(s).")
        self.problems += found
        return not found

    def _retraining(self, unit: Unit) -> float | None:
        """The recorded seconds of the unit's networks whose files are gone, or None if it lacks none."""
        needed = [each.digest for each in unit.arguments.values() if isinstance(each, Weights)]
        seconds = [verify.cpu_seconds(self._makers[name][1]) for name in needed if not self._file(name)]
        return sum(seconds) if seconds else None
