"""Tune neural networks without giving private data away."""

from privtune import moved  # noqa: F401  (keeps released module paths importing)
from privtune.errors import BudgetExhausted, HolderUnreachable, InputError, PrivtuneError, SearchFailed, TrialFailed
from privtune.feedback import baselines
from privtune.feedback.calibration import calibrate
from privtune.feedback.cma_es import CMAES
from privtune.feedback.directions import learn_directions
from privtune.feedback.guided import GuidedSearch
from privtune.feedback.holder import DataHolder
from privtune.feedback.keys import KeyParameters
from privtune.feedback.lcps import LCPS
from privtune.feedback.messages import read_reply, write_request
from privtune.feedback.pps import PPS
from privtune.feedback.random_search import RandomSearch
from privtune.feedback.remote import RemoteHolder
from privtune.feedback.search import Search
from privtune.feedback.service import serve
from privtune.feedback.tuning import Run, tune
from privtune.leakage.auditing import Report, Reports, audit
from privtune.leakage.embedding import Embedding, learn_embedding, load_embedding
from privtune.leakage.layers import embed
from privtune.leakage.pareto import Study, pareto_search

__all__ = [
    "CMAES",
    "LCPS",
    "PPS",
    "BudgetExhausted",
    "DataHolder",
    "Embedding",
    "GuidedSearch",
    "HolderUnreachable",
    "InputError",
    "KeyParameters",
    "PrivtuneError",
    "RandomSearch",
    "RemoteHolder",
    "Report",
    "Reports",
    "Run",
    "Search",
    "SearchFailed",
    "Study",
    "TrialFailed",
    "audit",
    "baselines",
    "calibrate",
    "embed",
    "learn_directions",
    "learn_embedding",
    "load_embedding",
    "pareto_search",
    "read_reply",
    "serve",
    "tune",
    "write_request",
]
