"""The named metrics against scikit-learn and Fairlearn, and models that give probabilities."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import privtune as pt


def linear(classes):
    """Whole-number weights on whole-number inputs make many ties."""
    layer = nn.Linear(3, classes)
    nn.utils.vector_to_parameters(torch.randint(-1, 2, (4 * classes,)).float(), layer.parameters())
    return layer, torch.randint(-2, 3, (200, 3)).float(), torch.randint(max(classes, 2), (200,))


def reference(name, logits, y, groups):
    logits = torch.cat([0 * logits, logits], dim=1) if logits.shape[1] == 1 else logits
    guesses = logits.argmax(dim=1)
    if name in ("equalized_odds", "demographic_parity"):
        import fairlearn.metrics

        return -getattr(fairlearn.metrics, f"{name}_difference")(y.numpy(), guesses.numpy(), sensitive_features=groups)
    return {
        "accuracy": lambda: metrics.accuracy_score(y, guesses),
        "balanced_accuracy": lambda: metrics.balanced_accuracy_score(y, guesses),
        "f1": lambda: metrics.f1_score(y, guesses, zero_division=0),
        "f1_macro": lambda: metrics.f1_score(y, guesses, average="macro"),
        "roc_auc": lambda: metrics.roc_auc_score(y, logits[:, 1] - logits[:, 0]),
        "neg_log_loss": lambda: -metrics.log_loss(y, logits.double().softmax(dim=1), labels=range(logits.shape[1])),
    }[name]()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_metrics_match_the_libraries(classes):
    names = ["accuracy", "balanced_accuracy", "f1_macro", "neg_log_loss"]
    names += ["f1", "roc_auc", "equalized_odds", "demographic_parity"] if classes <= 2 else []
    (layer, x, y), groups = linear(classes), np.random.default_rng(0).choice(["north", "south", "east"], 200)
    keys, y = pt.KeyParameters(layer), y.clamp(max=3)  # of five classes, one has no rows
    holder = pt.DataHolder(keys, x, y, metric=names, groups=groups, digits=None)
    for candidates in (torch.stack([keys.vector(), 0 * keys.vector()]), pt.PPS(keys, batch_size=2).ask()):
        for theta, scores in zip(candidates, holder(candidates), strict=True):
            logits = keys.apply(theta)(x).detach()
            assert scores.tolist() == pytest.approx([reference(name, logits, y, groups) for name in names], abs=1e-5)


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3)])
def test_regression_is_scored_and_fine_tuned(shape):
    x, y = torch.randn(50, 3), torch.randn(shape)
    keys = pt.KeyParameters(nn.Linear(3, y[0].numel()))
    holder = pt.DataHolder(keys, x, y, metric="neg_mean_squared_error", digits=None)
    theta = pt.baselines.opt(keys, x, y, loss="squared_error", rate=0.1, epochs=100)
    design = torch.cat([x, torch.ones(50, 1)], dim=1)
    best = design @ torch.linalg.lstsq(design, y.view(50, -1)).solution
    errors = [metrics.mean_squared_error(y, each) for each in (keys.model(x).detach(), best)]
    assert (-holder(torch.stack([keys.vector(), theta]))).tolist() == pytest.approx(errors, rel=1e-3)


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.mark.parametrize(
    ("classes", "function"),
    [
        (1, nn.Sigmoid()),
        (1, lambda z: z.sigmoid().squeeze(1).clamp(1e-6, 1)),
        (1, lambda z: 1 / (1 + torch.exp(-z))),
        (2, lambda z: z.softmax(dim=1)[:, 1]),
        (2, nn.Softmax(dim=1)),
        (2, nn.LogSoftmax(dim=1)),
    ],
)
def test_probabilities_score_and_train_like_their_logits(classes, function):
    layer, x, y = nn.Linear(3, classes), torch.randn(80, 3), torch.randint(2, (80,))
    names = ["accuracy", "f1", "roc_auc", "neg_log_loss", "equalized_odds"]

    def results(model):
        keys = pt.KeyParameters(model)
        holder = pt.DataHolder(keys, x, y, metric=names, groups=x[:, 0] > 0, digits=None)
        return holder(keys.vector()[None]).float(), pt.baselines.opt(keys, x, y, epochs=3), pt.baselines.tent(keys, x)

    torch.testing.assert_close(results(Then(layer, function)), results(layer))


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    keys = pt.KeyParameters(Then(nn.Linear(3, 1), lambda z: z / 100 + 0.2))
    assert pt.DataHolder(keys, torch.randn(30, 3), torch.ones(30))(keys.vector()[None]) == 1


def test_a_metric_function_gets_ordinary_contiguous_outputs():
    layer, x, y = linear(3)
    keys = pt.KeyParameters(layer)
    holder = pt.DataHolder(keys, x, y, metric=lambda outputs, _: outputs.view(-1)[1], digits=None)
    assert holder(keys.vector().repeat(2, 1)).tolist() == [layer(x)[0, 1].item()] * 2


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (3, {"metric": "f1"}, "f1_macro"),
        (3, {"metric": "roc_auc"}, "two classes"),
        (2, {"metric": "roc_auc", "y": [1] * 200}, "both classes"),
        (2, {"metric": "equalized_odds"}, "needs groups="),
        (2, {"metric": "equalized_odds", "groups": ["one"] + ["rest"] * 199}, "both classes in every group"),
        (2, {"metric": "neg_mean_squared_error"}, "one label for each"),
        (1, {"metric": "neg_mean_squared_error", "y": [np.nan] * 200}, "labels hold NaN"),
    ],
)
def test_a_metric_that_cannot_mean_anything(classes, options, message):
    layer, x, y = linear(classes)
    keys = pt.KeyParameters(layer)
    with pytest.raises(pt.InputError, match=message):
        pt.DataHolder(keys, x, **{"y": y} | options)(keys.vector()[None])


@pytest.mark.parametrize(
    ("classes", "labels"), [(1, [-1, 1]), (1, [1, 2]), (1, [0.3, 7.5]), (1, [0, np.nan]), (3, [1, 3]), (3, [0.5, 1])]
)
def test_fine_tuning_refuses_labels_that_cross_entropy_cannot_mean(classes, labels):
    layer, x, _ = linear(classes)
    with pytest.raises(pt.InputError, match="squared_error"):
        pt.baselines.opt(pt.KeyParameters(layer), x, labels * 100)
    with pytest.raises(pt.InputError, match="squared_error"):
        pt.learn_directions(pt.KeyParameters(layer), x, labels * 100, shifts=[torch.neg])
