"""A holder's account of what it has answered: the queries, the most bits they could carry, and the privacy spent."""

import json
import math
import os
import uuid
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from privtune.errors import InputError
from privtune.files import write_atomically

LEDGER_FORMAT = 2
_FLOAT_DECADES = 633  # from 5e-324 to 1.8e308


@dataclass(frozen=True)
class Entry:
    """`rho` is the privacy spent, in zero-concentrated differential privacy; None for answers without noise.

    An entry for a request with an id also keeps what was asked, as a digest, and the scores or the error it got.
    """

    queries: int
    bits: float
    rho: float | None = None
    time: str | None = None
    request: str | None = None
    digest: str | None = None
    scores: list[Any] | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        if type(self.queries) is not int or not all(
            0 <= n < math.inf for n in (self.queries, self.bits, self.rho or 0)
        ):
            raise ValueError


class Ledger:
    """Entries are only ever added, each under a random name of its own.

    So two ledgers merge by union: an old copy takes nothing away, and no query is counted twice.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.requests: dict[str, Entry] = {}
        self.queries, self.bits, self.rho = 0, 0.0, 0.0
        self._lines: list[str] = []  # the entries as they are written, so that each is encoded once
        self._written: bytes | None = None

    def add(self, entry: Entry, name: str | None = None) -> None:
        self.entries[name or uuid.uuid4().hex] = entry
        if entry.request is not None:
            self.requests.setdefault(entry.request, entry)
        self.queries += entry.queries
        self.bits += entry.bits
        self.rho += math.inf if entry.rho is None else entry.rho

    def merge(self, path: Path) -> None:
        """Take in the entries of a file. A file that is refused changes nothing."""
        try:
            if (stored := path.read_bytes()) == self._written:
                return
            content = json.loads(stored)
            newer = content["format"] > LEDGER_FORMAT
            entries = {} if newer else {name: Entry(**entry) for name, entry in content["entries"].items()}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Give the path that holder.save wrote.") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a ledger, or is damaged. Give the path that holder.save wrote.") from None
        if newer:
            raise InputError(
                f"{path} has ledger format {content['format']}, and this privtune reads up to {LEDGER_FORMAT}. "
                "Upgrade it."
            )
        if any(self.entries.get(name, entry) != entry for name, entry in entries.items()):
            raise InputError(f"{path} is damaged: an entry differs from the one that was saved. Restore the file.")
        for name, entry in entries.items():
            if name not in self.entries:
                self.add(entry, name)

    def write(self, path: Path) -> None:
        for name, entry in islice(self.entries.items(), len(self._lines), None):
            fields = {field: value for field, value in vars(entry).items() if value is not None}
            self._lines.append(f"{json.dumps(name)}: {json.dumps(fields)}")
        lines = ",\n".join(self._lines)
        self._written = f'{{"format": {LEDGER_FORMAT}, "entries": {{\n{lines}\n}}}}\n'.encode()
        write_atomically(path, self._written, durable=True)


def locked(path: Path) -> FileLock:
    """Keeps other processes from a ledger between its reading and its writing. One thread may take it twice."""
    return _lock(f"{path.resolve()}.lock", os.getpid())


@lru_cache(maxsize=16)
def _lock(name: str, process: int) -> FileLock:
    """Kept, because making one takes longer than taking it. A forked process makes its own."""
    return FileLock(name, is_singleton=True)


def bits_per_score(metric: Any, rows: int, digits: int | None) -> float:
    """The logarithm of at least as many values as a score can take on any data of `rows` rows.

    However queries are chosen, answers with that many values can tell no more than that many cases apart.
    """
    per_decade = math.inf if digits is None else 9 * 10 ** (min(digits, 20) - 1)
    if isinstance(metric, str) and metric.startswith(("accuracy", "top")):
        # A count over `rows`. Each decade has as many as it has counts or rounded values, whichever is fewer.
        counts = [rows // 10**power - rows // 10 ** (power + 1) for power in range(len(str(rows)))]
        values = 1 + sum(min(count, per_decade + 1) for count in counts)
    elif metric == "demographic_parity":
        # A gap between two fractions of at most `rows`, which is 0 or lies between 1 / rows^2 and 1.
        values = min((rows + 1) ** 4, 2 + per_decade * len(str(rows**2)))
    else:
        values = 2 + 2 * per_decade * _FLOAT_DECADES  # any number of either sign, and both zeros
    return min(math.log2(values), 64.0)
