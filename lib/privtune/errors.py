"""The errors that privtune raises on purpose. Each message names the cause and the fix."""

from importlib import import_module
from typing import Any


class PrivtuneError(Exception):
    """Base class: the command line prints these without a traceback."""


class InputError(PrivtuneError, ValueError):
    """An argument or a file that cannot be used as it is."""


class BudgetExhausted(PrivtuneError, RuntimeError):
    """A call would take a data holder past its budget of queries or of privacy."""


class HolderUnreachable(PrivtuneError, ConnectionError):
    """No data holder answers at an address."""


class MissingData(PrivtuneError, FileNotFoundError):
    """A data set is neither on disk nor downloadable."""


class VerificationFailed(PrivtuneError):
    """Stored records disagree with what the code computes now."""


class TrialFailed(PrivtuneError):
    """Raised by an objective whose trial gave no usable model. A search records it and goes on.

    `status` says why, such as "diverged" or "collapsed". `measured` are values to record all the same.
    """

    def __init__(self, status: str, measured: dict[str, float] | None = None) -> None:
        super().__init__(status)
        self.status, self.measured = status, measured or {}


class SearchFailed(PrivtuneError, RuntimeError):
    """No trial of a search gave a usable model."""


def extra(module: str, name: str) -> Any:
    """Import a module that comes with the extra `name`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise PrivtuneError(f"This needs {error.name}. Install it with: pip install 'privtune[{name}]'") from None
