"""Results on a GPU, against the CPU's. Run them with `pytest -m gpu`."""

import copy
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

import privtune as pt
from conftest import NEEDS_GPU
from privtune.devices import resolve_device
from privtune.lab.handles import DataHandle
from privtune.lab.steps.bench import Bench
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import trained_head
from privtune.models import TextCNN, mlp, predict, resnet26, seeded
from privtune.models.gradients import Gradients
from test_defences import DEFENCES, assert_hides_the_leak
from test_evaluation import signature
from test_face_training import RECIPE, SETUP, same_weights

pytestmark = NEEDS_GPU
CUDA = torch.device("cuda")


def test_auto_takes_the_gpu():
    assert resolve_device("auto").type == "cuda"


@pytest.mark.parametrize(
    ("build", "select", "inputs", "batch_stats"),
    [
        (lambda: mlp(9, 20), "last", lambda: torch.randn(200, 9), None),
        (lambda: resnet26(8), "norm", lambda: torch.randint(256, (60, 3, 32, 32), dtype=torch.uint8), 20),
        (lambda: resnet26(8), "norm", lambda: torch.randint(256, (60, 3, 32, 32), dtype=torch.uint8), None),
        (lambda: TextCNN(50, 8, 8), "embedding", lambda: torch.randint(50, (40, 12)), None),
    ],
)
def test_a_search_gets_the_cpus_scores(build, select, inputs, batch_stats):
    keys, x = pt.KeyParameters(build(), select), inputs()
    options = {"metric": signature, "digits": None, "batch_stats": batch_stats}
    here, there = (pt.DataHolder(keys, x, torch.zeros(len(x)), device=each, **options) for each in ("cpu", "cuda"))
    search = pt.LCPS(keys)
    for _ in range(20):
        scores = there(search.ask())
        torch.testing.assert_close(scores, here(search.ask()), rtol=0.01, atol=2e-3)  # convolutions use TF32 there
        search.tell(scores)
    first, second = (predict(holder.finalize(search.theta), x) for holder in (here, there))
    torch.testing.assert_close(first, second, rtol=0.02, atol=0.02)


def test_only_a_holder_without_noise_joins_batches():
    keys, x = pt.KeyParameters(resnet26(8).cuda(), "norm"), torch.randint(256, (60, 3, 32, 32), dtype=torch.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("privtune.feedback.holder.PrivateScores", MagicMock())  # OpenDP is optional
        holders = [pt.DataHolder(keys, x, torch.arange(60) % 10, batch_stats=20, epsilon=each) for each in (None, 1)]
    assert [len(each._evaluator._chunks) for each in holders] == [1, 3]


@pytest.mark.parametrize("metric", ["balanced_accuracy", "f1", "f1_macro", "roc_auc", "neg_log_loss", "equalized_odds"])
def test_named_metrics_agree(metric):
    keys, x = pt.KeyParameters(mlp(4, 6), "last"), torch.randn(400, 4)
    candidates, options = pt.PPS(keys).ask(), {"metric": metric, "groups": x[:, 1] > 0}
    scores = (pt.DataHolder(keys, x, x[:, 0] > 0, device=each, **options)(candidates) for each in ("cpu", "cuda"))
    torch.testing.assert_close(*scores, rtol=0, atol=0.011)


def test_metrics_baselines_and_the_audit_agree():
    model, x = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 2)), torch.randn(400, 6)
    y, found = (x[:, 0] > 0).long(), []
    for device in ("cpu", "cuda"):
        keys = pt.KeyParameters(copy.deepcopy(model).to(device), "norm")
        thetas = torch.stack([pt.baselines.opt(keys, x, y, epochs=3), pt.baselines.tent(keys, x)])
        holder = pt.DataHolder(keys, x, y, metric=["accuracy", "top2", "demographic_parity"], groups=x[:, 1] > 0)
        found.append((thetas, holder(thetas), pt.audit(x.to(device), y.to(device)).risk))
    torch.testing.assert_close(*found, rtol=0, atol=0.01)


def test_really_running_out_of_memory_changes_no_score():
    keys, x = pt.KeyParameters(resnet26(32).cuda(), "norm"), torch.randint(256, (4000, 3, 32, 32), dtype=torch.uint8)
    candidates = keys.vector().cpu() + 0.01 * torch.randn(2, len(keys))
    roomy, cramped = (pt.DataHolder(keys, x, x[:, 0, 0, 0], metric=signature, digits=None, memory=2**36) for _ in "ab")
    expected = roomy(candidates)
    del roomy
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        torch.testing.assert_close(cramped(candidates), expected, rtol=1e-2, atol=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(cramped._evaluator._chunks) > 1


def test_replayed_steps_are_the_cpus():
    x, y = torch.randn(230, 6), torch.randint(3, (230,))
    recipe = Recipe(50, "focal", "SGD", 1e-3, head="CosFace")  # no dropout, whose draws differ between devices
    here, there = (trained_head(x.to(each), y, recipe, 4, 0, 0, balanced=True) for each in ("cpu", "cuda"))
    assert not torch.allclose(here.directions, trained_head(x, y, recipe, 3, 0, 0, balanced=True).directions, atol=1e-3)
    torch.testing.assert_close(there.directions.cpu(), here.directions, rtol=0, atol=1e-4)


def test_replays_draw_new_random_numbers():
    weight = torch.ones(100, device=CUDA, requires_grad=True)
    gradients, drawn = Gradients(lambda x: (weight * torch.rand_like(x)).sum(), [weight]), []
    with seeded(0):
        for _ in range(6):
            gradients(weight.detach())
            drawn.append(weight.grad.clone())
    assert len(torch.stack(drawn).unique(dim=0)) == 6


@pytest.mark.parametrize(("body", "optimizer"), [("VGG16", "Adam"), ("VGG16", "SGD"), ("IR-SE-50", "Adam")])
def test_face_training_learns_and_resumes_exactly(tmp_path, body, optimizer):
    data = DataHandle("fairface", None, (("train", 1000), ("validation", 200)))
    setup, recipe = SETUP | {"width": 4, "body": body}, replace(RECIPE, optimizer=optimizer, batch_size=45)
    unbroken = Bench(data, setup, "gender", 0, tmp_path / "a", CUDA).trained(recipe, 4)
    Bench(data, setup, "gender", 0, tmp_path / "b", CUDA).trained(recipe, 1)
    assert same_weights(Bench(data, setup, "gender", 0, tmp_path / "b", CUDA).trained(recipe, 4), unbroken)
    assert unbroken.utility("report")["error"] < 0.1

    bench = Bench(data, setup, "gender", 0, tmp_path / "a", torch.device("cpu"))  # reads the GPU's checkpoint
    here, there = bench.trained(recipe, 4).embeddings("report"), unbroken.embeddings("report")
    assert (here - there).norm() < 0.01 * here.norm()


@pytest.mark.parametrize("defence", DEFENCES, ids=lambda defence: type(defence).__name__)
def test_defences_work_there_too(defence, monkeypatch):
    monkeypatch.setattr("privtune.leakage.defences.base.worthwhile", lambda device, weights: device)
    assert_hides_the_leak(defence, "cuda")
