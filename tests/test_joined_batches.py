"""Several batches of statistics in one pass, as a holder on a GPU takes them, against one batch at a time."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import privtune as pt
from conftest import DEVICES
from privtune.feedback.evaluation import Evaluator
from privtune.feedback.joined_batches import joined
from privtune.models import resnet26
from privtune.rows import Rows, batches


class Sequences(nn.Module):
    """Rows of 4 steps of 3 values, in a model that is awkward in one `way`."""

    def __init__(self, way):
        super().__init__()
        self.way, self.first, self.norm, self.head = way, nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)

    def forward(self, x):
        x = self.first(x)
        if self.way == "steps within rows":
            x = self.norm(x.flatten(0, 1)).unflatten(0, (-1, 4))
        elif self.way == "rows within steps":
            x = self.norm(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (4, -1)).transpose(0, 1)
        else:
            x = self.norm(x.mT).mT
        if self.way == "untraceable" and x.isnan().any():
            raise ValueError
        x = x.relu().mean(dim=1)
        return self.head(functional.batch_norm(x, None, None, training=True) if self.way == "its own statistics" else x)


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def flat(norm):
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 5), norm, nn.Tanh(), nn.Linear(5, 2))


def evaluators(model, x, size, device):
    keys, rows = pt.KeyParameters(model, "*"), Rows(x, labelled=False)
    both = [Evaluator(keys, rows, torch.device(device), size, 2**30, join) for join in (False, True)]
    return keys, *both


def assert_alike(keys, apart, together):
    search = pt.LCPS(keys, divisor=10**6)
    for _ in range(6):
        expected, found = (torch.cat(list(each.outputs(search.ask()))) for each in (apart, together))
        assert (found - expected).norm() < (1e-2 if found.is_cuda else 1e-4) * expected.norm()  # there, with TF32
        search.tell(expected.mean(dim=(1, 2)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "chunks"), [(40, 1), (41, 2), (45, 2)])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: resnet26(2), (3, 8, 8)),
        (lambda: flat(nn.BatchNorm1d(5, affine=False)), (4, 3)),
        (lambda: Sequences("plain"), (4, 3)),
        (lambda: Sequences("untraceable"), (4, 3)),
    ],
)
def test_joined_batches_keep_their_own_statistics(build, shape, rows, chunks, device):
    keys, apart, together = evaluators(build(), 120 + 60 * torch.randn(rows, *shape), 10, device)
    assert len(together._chunks) == chunks < len(apart._chunks)
    assert_alike(keys, apart, together)
    assert len(copy.deepcopy(together)._chunks) == chunks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["steps within rows", "rows within steps", "its own statistics", "a subclass"])
def test_other_models_go_one_batch_at_a_time(way, device):
    model = flat(Activated(5)) if way == "a subclass" else Sequences(way)
    keys, apart, together = evaluators(model, torch.randn(40, 4, 3), 10, device)
    assert together._chunks == apart._chunks
    assert_alike(keys, apart, together)


def test_a_probe_of_equal_rows_proves_nothing():
    x = torch.cat([torch.ones(8, 4, 3), torch.randn(32, 4, 3)])
    assert_alike(*evaluators(Sequences("its own statistics"), x, 10, "cpu"))


def test_running_out_of_memory_parts_the_batches(monkeypatch):
    keys, apart, together = evaluators(Sequences("plain"), torch.randn(81, 4, 3), 10, "cpu")
    finish = together._finish

    def cramped(*arguments):
        if (outputs := finish(*arguments)).shape[1] > 11:
            raise torch.OutOfMemoryError
        return outputs

    monkeypatch.setattr(together, "_finish", cramped)
    assert_alike(keys, apart, together)
    assert together._chunks == apart._chunks


@given(st.integers(2, 60), st.integers(2, 12), st.integers(1, 70))
def test_chunks_are_whole_batches(rows, size, most):
    parts = []
    for chunk in joined(rows, size, most):
        length = chunk.stop - chunk.start
        assert length <= max(most, size + 1)
        step = length if length % size else size
        parts += [slice(start, start + step) for start in range(chunk.start, chunk.stop, step)]
    assert parts == batches(rows, size)
