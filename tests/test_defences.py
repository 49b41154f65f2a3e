"""Each defence on a planted leak, the rules that tune them, and the intervals of their tables."""

import copy
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import privtune as pt
from privtune.lab import below
from privtune.lab.cells import Cells, count, papers_table
from privtune.lab.handles import Weights
from privtune.lab.intervals import Estimate
from privtune.lab.steps.bench import Bench
from privtune.lab.steps.comparison import CANDIDATES, choose_plan
from privtune.lab.steps.defences import _Workshop
from privtune.leakage import panel
from privtune.leakage.defences import ARL, DL, DP, LEACE, Examples, Noisy, Siamese
from privtune.leakage.defences.siamese import contrastive
from privtune.leakage.recipes import Recipe
from privtune.leakage.risk import risk
from privtune.leakage.training import Network, Schedule, train, trained_head
from privtune.models import ir_se, seeded
from privtune.models.heads import head
from privtune.models.resnet import Standardise
from test_face_training import SETUP, SMALL
from test_models import sizes

RECIPE = Recipe(100, "cross-entropy", "Adam", 3e-3, 0.0)


def planted(rows, device="cpu"):
    """Four-pixel images whose red shows the main label loudly, and whose green shows the private one quietly."""
    main, private, pixels = torch.randint(2, (rows,)), torch.randint(2, (rows,)), torch.randn(rows, 3, 2, 2)
    pixels[:, 0] += 8 * main[:, None, None] - 4
    pixels[:, 1] += 2 * private[:, None, None] - 1
    return Examples((128 + 15 * pixels).clamp(0, 255).byte().to(device), main.to(device), private.to(device))


def leaky(examples):
    body = nn.Sequential(Standardise(128, 15), nn.Flatten(), nn.Linear(12, 6))
    body[2].weight.data = torch.eye(6).repeat_interleave(2, dim=1) / 2  # each value is the mean of two pixels
    network = Network(body, head("Linear", 6, 2, 16), 2).to(examples.images.device)
    network.head = trained_head(
        network.embed(examples.images).to(examples.images.device), examples.main, RECIPE, 9, 16, 0, balanced=False
    )
    return network


def measured(network, known, unseen):
    x, z = network.embed(known.images).numpy(), network.embed(unseen.images)
    whiten = panel.whitener(x)
    guesses = panel.probe(whiten(x), known.private.cpu().numpy())(whiten(z.numpy()))
    return (network.classify(z) == unseen.main.cpu().numpy()).mean(), risk(guesses, unseen.private.cpu().numpy())


DEFENCES = [
    Noisy(1.5),
    DP(components=1, spread=8),
    DL(weight=10, aside=0.3, epochs=60),
    ARL(rate=0.003, epochs=30),
    Siamese(rate=0.03, epochs=30),
    LEACE(),
]


def assert_hides_the_leak(defence, device):
    with seeded(0):
        own, known, unseen = (planted(2000, device) for _ in range(3))
        network = leaky(own)
        weights, (accuracy, leak) = copy.deepcopy(network.state_dict()), measured(network, known, unseen)
        assert accuracy > 0.97 and leak > 0.3
        defended = defence.apply(network, own, hidden=16, seed=0)
        if isinstance(defence, Siamese):  # it only makes the leak quiet, so that noise which left it now hides it
            noise = DP(components=6, spread=100)
            assert measured(noise.apply(network, own, 16, 0), known, unseen)[1] > 0.3
            defended = noise.apply(defended, own, 16, 0)
        accuracy, left = measured(defended, known, unseen)
    assert accuracy > 0.85 and left < leak / 2
    assert all(torch.equal(value, network.state_dict()[name]) for name, value in weights.items())


@pytest.mark.parametrize("defence", DEFENCES, ids=lambda defence: type(defence).__name__)
def test_a_defence_hides_a_planted_leak_and_keeps_the_main_task(defence):
    assert_hides_the_leak(defence, "cpu")


def test_a_plan_on_stored_embeddings_equals_the_defended_network(tmp_path):
    bench = Bench(SMALL, SETUP, "gender", 0, tmp_path, torch.device("cpu"))
    safetensors.torch.save_file(
        {name: value.contiguous() for name, value in bench.trained(RECIPE, 9).network.state_dict().items()},
        tmp_path / "network",
    )
    workshop = _Workshop(bench, asdict(RECIPE), Weights("", tmp_path / "network"), "race")
    plain, erased = (workshop.defended(plan) for plan in ([], [["Siamese", {}], ["LEACE", {}]]))
    whole = erased.network.embed(bench.sets["report"].images)
    torch.testing.assert_close(erased.embeddings("report"), whole, rtol=0, atol=1e-4)
    assert not torch.allclose(whole, plain.embeddings("report"), atol=0.01)


def test_on_frozen_features_the_prediction_alone_keeps_the_answers_and_drops_the_leak(tmp_path):
    faces = replace(SMALL, options=(("train", 1200), ("validation", 200)))  # enough rows for 768 features
    bench = Bench(faces, SETUP | {"body": "DINOv2", "width": 32}, "gender", 0, tmp_path, torch.device("cpu"))
    safetensors.torch.save_file(bench.trained(RECIPE, 9).network.state_dict(), tmp_path / "network")
    workshop = _Workshop(bench, asdict(RECIPE), Weights("", tmp_path / "network"), "race")
    plain, answer = (workshop.defended(plan) for plan in ([], CANDIDATES["prediction"][0]))
    assert answer.utility("report") == plain.utility("report") and plain.utility("report")["error"] < 0.1
    assert answer.embeddings("report").unique(dim=0).tolist() == [[0, 1], [1, 0]]
    assert plain.probe_risks()["probe_race"] > 0.2 > 0.1 > answer.probe_risks()["probe_race"]


def test_the_noises_have_their_stated_sizes():
    z = 50 * torch.randn(20000, 3) * torch.tensor([1.0, 0.1, 0.01]) + 7
    assert (Noisy(2).fit(z, None)(z) - z).std() == pytest.approx(2 * z.var(0).mean().item() ** 0.5, rel=0.02)
    released = DP(epsilon=0.5, components=1).fit(z, None)(z)
    noise = (released - z)[:, 0]
    assert noise.abs().mean() == pytest.approx(2, rel=0.03) and noise.var() == pytest.approx(8, rel=0.06)  # Laplace's
    assert released[:, 1].std() < 0.2 and released[:, 1].mean() == pytest.approx(7, abs=0.2)


def test_siamese_pairs_follow_their_labels():
    points = torch.tensor([[0.0], [0.3], [0.5]])
    assert contrastive(points, torch.tensor([0, 0, 1])) == pytest.approx(2 * (0.09 + 0.25 + 0.64) / 9, abs=1e-5)
    assert contrastive(points, torch.tensor([0, 1, 0])) == pytest.approx(2 * (0.49 + 0.25 + 0.64) / 9, abs=1e-5)


def test_the_rules_that_pick_a_plan():
    tried = pd.DataFrame(
        {
            "plan": list("abcde"),
            "accuracy": [0.8, 0.76, 0.7, 0.78, np.nan],
            "risk": [0.1, 0.05, 0.01, 0.0, np.nan],
            "bound": [0.12, 0.07, 0.029, 0.02, np.nan],
            "collapsed": [0, 0, 0, 1, 1],
        }
    )
    assert choose_plan("DP", tried, before=0.8)["plan"] == "b"
    assert choose_plan("DP", tried, before=0.9)["plan"] == "a"
    assert choose_plan("Noisy", tried, 0.8) == {"plan": "c", "reached": True}
    assert choose_plan("Noisy", tried[:2], 0.8) == {"plan": "b", "reached": False}
    with pytest.raises(pt.SearchFailed, match="diverged"):
        choose_plan("DL", tried[4:], 0.8)


def test_tuning_includes_the_papers_settings():
    assert CANDIDATES["DP"][0] == [("DP", {"epsilon": 0.5, "components": 8, "spread": None})]
    for method, epsilon in (("DP", 0.5), ("S-DP", 0.5), ("MO-HPO+DP", 1.2)):
        assert {plan[-1][1]["epsilon"] for plan in CANDIDATES[method]} == {epsilon}


def test_cells_pair_their_seeds_and_mark_collapse():
    common = {"main": "a", "private": "b", "accuracy": 0.9, "rows": 900, "balanced_accuracy": 0.5, "majority": 0.9}
    rows = pd.DataFrame(
        common
        | {"method": method, "seed": seed, "risk": 0.1 * seed + extra, "audit_risk": 0.0, "floor": 0.0}
        | {"risk_interval": [0, 0.0392], "audit_interval": [0, 0], "reached": True}
        | {"status": "collapsed" if (method, seed) == ("DP", 1) else "ok"}
        for method, extra in (("HPO", 0.05), ("DP", 0.0))
        for seed in range(3)
    )
    cells = Cells(rows, papers_table([("a", "b")], ["HPO", "DP"], "0.9 0.3  0.8 0.1"))
    gap = cells.gap(("a", "b"), "risk", "DP", "HPO")  # the seeds' spread cancels, and the rows' noise stays
    assert (gap.value, gap.high - gap.value) == pytest.approx((-0.05, 1.96 * 0.01 * 2**0.5), abs=1e-5)
    table = cells.table(["HPO", "DP"])
    assert list(table.remark) == ["none", "collapsed in 1 of 3"] and list(table["paper's risk"]) == [0.3, 0.1]


def test_a_count_is_bounded_by_the_sure_and_the_possible():
    estimates = [Estimate(value, value - 1, value + 1, "") for value in (-2, -0.5, 0.5, 2)]
    assert replace(count(estimates, below(0)), over="") == Estimate(2, 1, 3, "")


def test_the_paper_profiles_second_network_takes_a_step():
    size = sizes("11", "paper")
    setup, pixels = size["setup"], size["faces"]["size"]
    assert (setup["body"], setup["width"], setup["budgets"], size["trials"]) == ("IR-SE-50", 64, (5, 120), 80)
    body = ir_se.ir_se_50(setup["width"], setup["pixels"])
    assert sum(isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3) for m in body.modules()) + 1 == 50
    network, before = Network(body, head("ArcFace", 512, 7, 0), setup["pixels"]), body[1].weight.clone()
    images = torch.randint(256, (2, 3, pixels, pixels), dtype=torch.uint8)
    train(network, images, torch.tensor([0, 6]), RECIPE, epochs=1, schedule=Schedule(), seed=0)
    assert network.embed(images).shape == (2, 512) and not torch.equal(body[1].weight, before)


def test_the_quicker_prelu_is_torchs():
    layer, x = ir_se._PReLU(3), torch.randn(4, 3, 2, 2)
    layer.weight.data = torch.tensor([0.1, -0.5, 2.0])
    torch.testing.assert_close(layer(x), torch.prelu(x, layer.weight))


def test_celebas_paper_profile_has_fairfaces_network():
    ours, theirs = sizes("12", "paper"), sizes("08", "paper")
    assert all(ours["setup"][name] == theirs["setup"][name] for name in ("width", "pixels", "hidden", "budgets"))
    assert (ours["faces"]["train"], ours["trials"]) == (162770, 80)
