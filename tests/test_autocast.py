"""Inside a caller's `torch.autocast`, results are rounded and nothing worse."""

import pytest
import torch
from torch import nn

import privtune as pt
from conftest import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


def task(device, select, rows=200):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    x = torch.randn(rows, 4)
    return pt.KeyParameters(model.to(device), select), x, (x[:, 0] > 0).long()


@pytest.mark.parametrize("batch_stats", [None, 50])
@pytest.mark.parametrize("select", ["0", "3", "norm", "last"])
def test_each_candidate_gets_its_own_score(device, select, batch_stats):
    keys, x, y = task(device, select)
    candidates = keys.vector().cpu() + torch.randn(6, len(keys))
    holder = pt.DataHolder(keys, x, y, metric="neg_log_loss", digits=None, batch_stats=batch_stats)
    exact = holder(candidates)
    with torch.autocast(device):
        rounded = holder(candidates)
    assert 0 < (rounded - exact).abs().max() < 0.1 * exact.std()
    torch.testing.assert_close(holder(candidates), exact)  # from no rounded activation


def test_a_holder_may_be_built_there(device):
    keys, x, y = task(device, "3")
    with torch.autocast(device):
        holder = pt.DataHolder(keys, x, y, metric="neg_log_loss", digits=None, batch_stats=50)
        holder(candidates := pt.PPS(keys).ask())
    usual = pt.DataHolder(keys, x, y, metric="neg_log_loss", digits=None, batch_stats=50)
    torch.testing.assert_close(holder(candidates), usual(candidates))


def test_groups_are_counted_exactly(device):
    keys, x, y = task(device, "last", rows=5002)
    holder = pt.DataHolder(keys, x, y, metric="demographic_parity", groups=torch.arange(5002) < 2503, digits=None)
    always_one = torch.cat([torch.zeros(17), torch.ones(1)])
    with torch.autocast(device):
        assert holder(always_one[None]).item() == 0


def test_fine_tuning_sees_its_own_steps(device):
    keys, x, y = task(device, "3")
    usual = pt.baselines.opt(keys, x, y, rate=0.05)
    with torch.autocast(device):
        found = pt.baselines.opt(keys, x, y, rate=0.05)
    first, second = pt.DataHolder(keys, x, y, metric="neg_log_loss")(torch.stack([usual, found]))
    assert second > first - 0.02


def test_the_audit_still_finds_a_leak(device):
    z = torch.randn(1000, 6)
    private = (z[:, 0] * z[:, 1] > 0).long()
    with torch.autocast(device):
        assert pt.audit(z.to(device), private).risk > 0.35
