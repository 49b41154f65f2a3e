"""A holder's account of what it has answered: how many queries, and the most bits that they could have carried."""

import json
import math
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from privtune.errors import InputError
from privtune.files import write_atomically

LEDGER_FORMAT = 1
_FLOAT_DECADES = 633  # from 5e-324 to 1.8e308


class Ledger:
    """Entries are only ever added, each under an id of its own.

    So two ledgers merge by union: an old copy takes nothing away, and no query is counted twice.
    """

    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, float]] = {}

    @property
    def queries(self) -> int:
        return sum(queries for queries, _ in self._entries.values())

    @property
    def bits(self) -> float:
        return math.fsum(bits for _, bits in self._entries.values())

    def add(self, queries: int, bits: float) -> None:
        self._entries[uuid.uuid4().hex] = queries, bits

    def merge(self, path: Path) -> None:
        """Take in the entries of a file. A file that is refused changes nothing."""
        try:
            content = json.loads(path.read_bytes())
            newer = content["format"] > LEDGER_FORMAT
            entries = {} if newer else {name: _checked(**entry) for name, entry in content["entries"].items()}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Give the path that holder.save wrote.") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a ledger, or is damaged. Give the path that holder.save wrote.") from None
        if newer:
            raise InputError(
                f"{path} has ledger format {content['format']}, and this privtune reads up to {LEDGER_FORMAT}. "
                "Upgrade it."
            )
        self._entries |= {name: max(entry, self._entries.get(name, entry)) for name, entry in entries.items()}

    def write(self, path: Path) -> None:
        entries = {name: {"queries": queries, "bits": bits} for name, (queries, bits) in self._entries.items()}
        write_atomically(path, json.dumps({"format": LEDGER_FORMAT, "entries": entries}, indent=1) + "\n")


def locked(path: Path) -> FileLock:
    """Keeps other processes from a ledger between its reading and its writing. One thread may take it twice."""
    return FileLock(f"{path.resolve()}.lock", is_singleton=True)


def _checked(queries: Any, bits: Any) -> tuple[int, float]:
    if type(queries) is not int or queries < 0 or not 0 <= bits < math.inf:
        raise ValueError
    return queries, float(bits)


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
