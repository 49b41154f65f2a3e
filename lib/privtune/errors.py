"""The errors that privtune raises on purpose. Each message names the cause and the fix."""


class PrivtuneError(Exception):
    """Base class: the command line prints these without a traceback."""


class InputError(PrivtuneError, ValueError):
    """An argument or a file that cannot be used as it is."""


class BudgetExhausted(PrivtuneError, RuntimeError):
    """A call would take a data holder past its query budget."""


class MissingData(PrivtuneError, FileNotFoundError):
    """A data set is neither on disk nor downloadable."""


class VerificationFailed(PrivtuneError):
    """Stored records disagree with what the code computes now."""
