"""Time `pt.audit` on 10,000 generated embeddings of 512 values with seven private classes.

python benchmarks/audit_speed.py
"""

import time

import numpy as np
import torch

import privtune as pt
from privtune.lab.provenance import processor
from privtune.lab.workers import one_thread

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    private = rng.integers(7, size=10_000)
    embeddings = rng.normal(size=(10_000, 512)) + 0.1 * rng.normal(size=(7, 512))[private]
    with one_thread():
        started = time.perf_counter()
        report = pt.audit(embeddings, private)
    print(f"{processor()}, one thread, torch {torch.__version__}")
    print(f"{time.perf_counter() - started:.1f} s; risk {report.risk:.3f}, found by the {report.adversary}")
