"""What can be seen of the GPU's code without one: the meta device plays its part."""

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import privtune as pt
from privtune.feedback.evaluation import Evaluator
from privtune.leakage.defences import ARL, DL, DP, Examples, Noisy, Siamese
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Network, Schedule, train, trained_head
from privtune.models import fit, flip_and_shift, resnet26
from privtune.models.heads import HEADS, head
from privtune.models.ir_se import ir_se_50
from privtune.models.vgg import vgg16
from test_evaluation import plain_scores, signature

aten, META = torch.ops.aten, torch.device("meta")


class Remote(TorchDispatchMode):
    """Refuses to mix host and meta tensors, and counts the trips between them. A value that is read back is 1."""

    trips = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket
        places = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        if name is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            self.trips += 1
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif name in (aten._local_scalar_dense, aten.allclose, aten.equal) and args[0].is_meta:
            self.trips += 1
            return 1.0 if name is aten._local_scalar_dense and args[0].is_floating_point() else name is not aten.equal
        elif name is aten.bincount and args[0].is_meta:
            self.trips += 1
            return args[0].new_empty(2)
        elif len(places) > 1:
            assert name is aten.copy_, f"{function} mixes devices"
            self.trips += 1
        return None if name in (aten._fused_sgd_, aten._fused_adam_) else function(*args, **kwargs)


@pytest.fixture(autouse=True)
def fused_anywhere(monkeypatch):
    monkeypatch.setattr(optimizers, "_get_fused_kernels_supported_devices", lambda: ["meta", "cpu"])
    monkeypatch.setattr(nn.functional, "one_hot", lambda labels: labels.new_empty(len(labels), 2))


def trips(work, *arguments):
    with Remote() as mode:
        work(*arguments)
    return mode.trips


def faces(rows, pixels=36):
    labels = torch.zeros(rows, dtype=torch.long, device=META)
    return Examples(torch.zeros(rows, 3, pixels, pixels, dtype=torch.uint8, device=META), labels, labels)


def test_a_tensor_left_behind_is_caught():
    with pytest.raises(AssertionError, match="mixes devices"):
        trips(lambda: torch.ones(3, device=META)[torch.arange(2)])
    assert trips(lambda: [float(torch.ones((), device=META)) for _ in range(3)]) == 3


@pytest.mark.parametrize("kind", HEADS)
def test_training_steps_make_no_trips(kind):
    def run(rows):
        network, examples = Network(vgg16(1), head(kind, 8, 2, 4), 32).to(META), faces(rows)
        recipe = Recipe(4, "focal", "SGD" if kind == "Linear" else "Adam", 0.1, head=kind)
        train(network, examples.images, examples.main, recipe, 1, Schedule(), 0)
        trained_head(torch.zeros(rows, 8, device=META), examples.main, recipe, 1, 4, 0, balanced=True)

    assert trips(run, 4) == trips(run, 12)


def test_the_second_network_and_plain_fitting_stay_on_the_device():
    def run(rows):
        model, x = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten()).to(META), torch.zeros(rows, 3, 8, 8)
        adam = torch.optim.Adam(model.parameters(), fused=True)
        fit(model, x, torch.zeros(rows), adam, epochs=1, batch_size=4, augment=flip_and_shift)
        ir_se_50(1, 16).to(META)(faces(2, 16).images)

    assert trips(run, 4) == trips(run, 12)


@pytest.mark.parametrize("defence", [ARL(epochs=1), Siamese(epochs=1), DL(epochs=1), DP(spread=2), Noisy()], ids=repr)
def test_defences_make_no_trips_in_their_steps(defence):
    def run(rows):
        if hasattr(defence, "fit"):
            z = torch.zeros(5 * rows, 12, device=META)
            assert defence.fit(z, faces(5 * rows))(z).is_meta
        else:
            body = nn.Sequential(vgg16(1)[:4], nn.Flatten())
            defence.apply(Network(body, head("Linear", 4, 2, 4), 2).to(META), faces(rows, 4), 4, 0)

    assert trips(run, 100) == trips(run, 200)


def test_candidates_and_chunks_make_no_trips():
    keys = pt.KeyParameters(nn.Sequential(*resnet26(2)[:2], nn.Flatten(), nn.Linear(32, 3)), "norm")

    def run(rows, count):
        evaluator = Evaluator(keys, pt.rows.Rows(torch.zeros(rows, 3, 4, 4), labelled=False), META, 4, 2**30)
        assert next(evaluator.outputs(torch.randn(count, len(keys)))).shape == (count, rows, 3)

    assert trips(run, 8, 2) == trips(run, 16, 6)


@pytest.mark.parametrize(("batch_stats", "fits"), [(None, True), (5, True), (10, False)])
def test_running_out_of_memory_shrinks_the_work_but_no_batch_of_statistics(monkeypatch, batch_stats, fits):
    keys, x = pt.KeyParameters(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), "0"), torch.randn(40, 3)
    holder = pt.DataHolder(keys, x, torch.zeros(40), metric=signature, digits=None, batch_stats=batch_stats)
    candidates, finish = torch.randn(7, len(keys)), Evaluator._finish

    def cramped(self, state, start, group):
        outputs = finish(self, state, start, group)
        if outputs.shape[0] > 2 or outputs.shape[1] > 6:  # candidates, rows
            raise torch.OutOfMemoryError
        return outputs

    monkeypatch.setattr(Evaluator, "_finish", cramped)
    if fits:
        torch.testing.assert_close(
            holder(candidates), plain_scores(keys, candidates, x, batch_stats), rtol=0, atol=1e-5
        )
    else:
        with pytest.raises(pt.InputError, match="lower batch_stats"):
            holder(candidates)
    assert holder.spent == (7 if fits else 0)
