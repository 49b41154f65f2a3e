import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("MPLBACKEND", "Agg")
# Without this optional package jsonschema imports seconds sooner, and nbformat never uses its checks of addresses.
sys.modules["rfc3987_syntax"] = None

ROOT = Path(__file__).resolve().parents[1]
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reaches the network, the user's data or the user's records."""
    monkeypatch.setenv("PRIVTUNE_OFFLINE", "1")
    monkeypatch.setenv("PRIVTUNE_DATA", str(tmp_path / "no-data"))
    monkeypatch.setenv("PRIVTUNE_LOCAL", str(tmp_path / "local"))
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    """The folder of real data beside the clone, if it has the named data set."""

    def folder(name):
        root = ROOT.parent / "shared" / "data"
        if not (root / name).is_dir():
            pytest.skip(f"needs the real {name} data in ../shared/data")
        return root

    return folder
