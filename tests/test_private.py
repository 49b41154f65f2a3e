"""The guarantee: one row's reach into what is computed, the noise that covers it, and the accounting."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import privtune as pt
from privtune.feedback import noise


def problem(rows=21, classes=3, norm=False):
    layers = [nn.Linear(4, 5), nn.BatchNorm1d(5) if norm else nn.Tanh(), nn.Linear(5, classes)]
    return pt.KeyParameters(nn.Sequential(*layers)), torch.randn(rows, 4), torch.randint(max(classes, 2), (rows,))


def private(keys, x, y, **options):
    return pt.DataHolder(keys, x, y, **{"budget": 100, "epsilon": 1, "digits": None} | options)


def before_noise(holder, candidates):
    """The numbers and the sensitivity that OpenDP is given."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "noisy", lambda totals, sensitivity, rho: seen.append((totals, sensitivity)) or totals)
        scores = holder(candidates)
    return scores, torch.tensor(seen[0][0], dtype=torch.double), seen[0][1]


def reach(keys, x, y, other_x, other_y, candidates, **options):
    """How far two data sets lie apart, as a share of the sensitivity."""
    _, one, sensitivity = before_noise(private(keys, x, y, **options), candidates)
    _, other, same = before_noise(private(keys, other_x, other_y, **options), candidates)
    assert sensitivity == same
    return (one - other).norm().item() / sensitivity


def margin(outputs, labels):
    return outputs.gather(1, labels[:, None])[:, 0] - outputs.mean(dim=1)


@pytest.mark.parametrize("classes", [1, 3])
def test_without_its_noise_a_score_is_the_clipped_mean(classes):
    keys, x, y = problem(classes=classes)
    candidates = 3 * torch.randn(4, len(keys))
    scores = before_noise(private(keys, x, y, metric=["accuracy", "neg_log_loss"]), candidates)[0]
    logits = torch.stack([keys.apply(theta)(x).detach() for theta in candidates])
    odds = (logits.sigmoid() if classes == 1 else logits.softmax(dim=-1)).double()
    odds = torch.cat([1 - odds, odds], dim=-1) if classes == 1 else odds
    likelihoods = odds[:, range(21), y].log()
    assert likelihoods.min() < -5
    torch.testing.assert_close(scores[:, 0], pt.DataHolder(keys, x, y, digits=None)(candidates))
    torch.testing.assert_close(scores[:, 1], likelihoods.clamp(min=-5).mean(dim=1), atol=1e-4, rtol=0)


def test_without_its_noise_a_centred_score_is_the_mean_of_clipped_rows():
    keys, x, y = problem()
    candidates = torch.randn(4, len(keys))
    scores = before_noise(private(keys, x, y, metric=margin, bounds=(-99, 99), clip=1.5), candidates)[0]
    values = torch.stack([margin(keys.apply(theta)(x).detach(), y) for theta in candidates]).double()
    expected = (values - values.mean(dim=0)).renorm(2, dim=1, maxnorm=1.5).mean(dim=1)
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:Some labels", "ignore:The inputs hold infinity")
@settings(max_examples=30)
@given(
    metric=st.sampled_from(["accuracy", "top2", "neg_log_loss", margin, ["accuracy", "neg_log_loss"]]),
    batch_stats=st.sampled_from([None, 5]),
    clip=st.sampled_from([None, 0.1, 2]),
    scale=st.sampled_from([0.1, 10, 1e30]),
    row=st.sampled_from([0, 9, 20]),
    value=st.sampled_from([-3, 1e6, 1e38, math.inf, math.nan]),
    label=st.integers(0, 2),
)
def test_no_replaced_row_reaches_past_the_sensitivity(metric, batch_stats, clip, scale, row, value, label):
    keys, x, y = problem(norm=True)
    other_x, other_y = x.clone(), y.clone()
    other_x[row], other_y[row] = value, label if metric is margin else 2 * label
    options = {"metric": metric, "batch_stats": batch_stats, "clip": clip, "bounds": (-2, 1)}
    assert reach(keys, x, y, other_x, other_y, scale * torch.randn(5, len(keys)), **options) <= 1


@pytest.mark.parametrize("options", [{}, {"clip": 0.5}, {"batch_stats": 5}, {"batch_stats": 5, "clip": 0.5}])
def test_the_worst_row_reaches_the_sensitivity(options):
    """So the test above can fail, and no noise is wasted. The last batch has six rows, and one turns them all."""
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    x, y = torch.zeros(11, 1), torch.tensor([0] * 10 + [1])
    x[10] = 1
    candidates = torch.tensor([[1.0], [-1.0]])
    assert 0.999 < reach(pt.KeyParameters(model), x, y, -x, y, candidates, **options) <= 1


def test_a_row_that_is_nan_or_breaks_the_model_or_the_metric_counts_as_wrong():
    class Fragile(nn.Linear):
        def forward(self, x):
            outputs = super().forward(x)
            if (outputs > 1000).any():
                raise RuntimeError("overflow")
            return outputs

    def fussy(outputs, labels):
        if (outputs > 1000).any():
            raise RuntimeError("overflow")
        return torch.ones(len(labels))

    x, y, candidates = torch.ones(20, 1), torch.ones(20), torch.tensor([[1.0], [200.0]])
    x[0], x[15] = math.nan, 10
    for model, metric in [(Fragile(1, 1, bias=False), "accuracy"), (nn.Linear(1, 1, bias=False), fussy)]:
        holder = private(pt.KeyParameters(model), x, y, metric=metric, bounds=(0, 1))
        assert before_noise(holder, candidates)[0].tolist() == [0.95, 0.9]


def test_a_model_of_named_inputs_that_ends_in_a_sigmoid_is_scored_as_without_noise():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 4), nn.Linear(4, 1)

        def forward(self, ids, mask):
            return self.head((self.words(ids) * mask[..., None]).sum(dim=1)).sigmoid()

    keys, y = pt.KeyParameters(Words()), torch.randint(2, (30,))
    x, candidates = {"ids": torch.randint(9, (30, 2)), "mask": torch.rand(30, 2) > 0.3}, torch.randn(3, 5) / 3
    options = {"metric": ["accuracy", "neg_log_loss"], "digits": None}
    exact = pt.DataHolder(keys, x, y, **options)(candidates)
    torch.testing.assert_close(before_noise(private(keys, x, y, **options), candidates)[0], exact, atol=1e-5, rtol=0)


class Mixing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layer, self.gate, self.how, self.seen = nn.Linear(4, 3), nn.Parameter(torch.zeros(1)), how, 0

    def forward(self, x):
        if self.how == "remembers":
            x, self.seen = x + self.seen, x.mean()
        elif self.how == "behind a closed gate":
            x = x + (self.gate - 100).relu() * x.mean(dim=0)
        else:
            x = nn.functional.batch_norm(x, None, None, training=True) if self.how == "normalises" else x.cumsum(0)
        return self.layer(x)


@pytest.mark.parametrize("how", ["normalises", "looks back", "behind a closed gate", "remembers"])
def test_a_model_that_mixes_rows_is_refused(how):
    with pytest.raises(pt.InputError, match="depends on other rows"):
        private(pt.KeyParameters(Mixing(how), "*"), *problem()[1:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "demographic_parity", "groups": [0, 1, 1] * 7}, "cannot bound"),
        ({"metric": "roc_auc"}, "cannot bound"),
        ({"metric": margin}, "needs bounds="),
        ({"metric": margin, "bounds": (0, math.inf)}, "needs bounds="),
        ({"metric": lambda outputs, labels: outputs.mean(), "bounds": (0, 1)}, "one value a row"),
        ({"metric": lambda outputs, labels: outputs[:, 0] - outputs.mean(), "bounds": (0, 1)}, "that row alone"),
        ({"metric": "top5"}, "at least k"),
        ({"y": ["a", "b", "c"] * 7}, "cannot be read from the labels"),
        ({"budget": None}, "needs a budget"),
        ({"epsilon": 0}, "epsilon must be"),
        ({"delta": 1}, "probability"),
        ({"epsilon": None, "clip": 1}, "Pass epsilon="),
    ],
)
def test_what_cannot_be_made_private_is_refused(options, cause):
    keys, x, y = problem()
    with pytest.raises(pt.InputError, match=cause):
        private(keys, x, **{"y": y} | options)


def test_the_noise_has_the_accounted_size_and_ignores_seeds():
    keys, x, y = problem()
    candidates, answers = keys.vector().repeat(2000, 1), []
    for _ in range(2):
        torch.manual_seed(0)
        answers.append(private(keys, x, y, budget=2000)(candidates))
    deviation = math.sqrt(2000 / (2 * noise.rho_of(1, 1e-5))) / 21
    assert torch.cat(answers).std().item() == pytest.approx(deviation, rel=0.07)  # six standard errors
    assert not answers[0].equal(answers[1])


@pytest.mark.parametrize(("epsilon", "delta"), [(0.3, 1e-5), (1, 1e-5), (8, 1e-7)])
def test_dp_accounting_agrees(epsilon, delta, monkeypatch):
    accounting = pytest.importorskip("dp_accounting")
    keys, x, y = problem()
    holder, events = private(keys, x, y, budget=30, epsilon=epsilon, delta=delta), []
    noise._calibrated.cache_clear()
    scales, gaussian = [], noise._gaussian
    monkeypatch.setattr(noise, "_gaussian", lambda scale: scales.append(scale) or gaussian(scale))
    for queries in (3, 10, 17):
        holder(keys.vector().repeat(queries, 1))
        events.append(accounting.GaussianDpEvent(scales[-1] / (2**20 * math.sqrt(queries))))
        renyi = accounting.rdp.RdpAccountant([1 + n / 20 for n in range(1, 6000)])
        theirs = renyi.compose(accounting.ComposedDpEvent(events)).get_epsilon(delta)
        assert holder.epsilon_spent == pytest.approx(theirs, rel=1e-3)
    assert 0.9999 * epsilon < holder.epsilon_spent <= epsilon and holder.remaining == 0


def test_privacy_is_spent_across_holders_whatever_their_budgets(tmp_path):
    keys, x, y = problem()
    first, second = private(keys, x, y, budget=10), private(keys, x, y, budget=1000)
    assert first.epsilon_spent == 0
    first(keys.vector().repeat(9, 1))
    first.save(tmp_path / "ledger")
    second.load(tmp_path / "ledger")
    assert (second.spent, second.remaining, second.epsilon_spent) == (9, 100, first.epsilon_spent)
    with pytest.raises(pt.BudgetExhausted, match="at epsilon 1"):
        second(keys.vector().repeat(101, 1))


@pytest.mark.parametrize("options", [{}, {"metric": "neg_log_loss", "clip": 1}])
def test_a_private_search_still_learns(options):
    layer, x = nn.Linear(2, 1), torch.randn(20000, 2)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 1.0]]), "bias": torch.zeros(1)})
    keys, y = pt.KeyParameters(layer), x[:, 0] > 0
    run = pt.tune(pt.PPS(keys, sigma=0.3, step=0.3, batch_size=10), private(keys, x, y, budget=200, **options))
    assert pt.DataHolder(keys, x, y)(run.theta[None]) > 0.8


@pytest.mark.parametrize("search", [pt.RandomSearch, pt.LCPS])
def test_centred_scores_are_not_spent_on_a_search_that_compares_batches(search):
    keys, x, y = problem()
    holder = private(keys, x, y, metric="neg_log_loss", clip=1.0)
    with pytest.raises(pt.InputError, match="compares scores between batches"):
        pt.tune(search(keys), holder)
    assert holder.spent == 0

    pt.tune(pt.LCPS(keys, importance=False), holder, queries=10)
    assert holder.spent == 10
    assert len(pt.tune(search(keys), private(keys, x, y), queries=20).history)
