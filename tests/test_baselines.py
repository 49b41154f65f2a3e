import pytest
import torch
from safetensors.torch import load_file, save_file

import privtune as pt
from privtune.models import fit, mlp, predict


@pytest.fixture
def shifted():
    """A trained classifier, and its task again with every input moved and stretched."""
    x = torch.randn(600, 4)
    y, model = x.sum(dim=1) > 0, mlp(4, 12)
    fit(model, x, y, torch.optim.Adam(model.parameters(), 0.02), epochs=8, batch_size=100)
    return model, 2 * x + 3, y


def accuracy(model, x, y):
    return ((predict(model, x)[:, 0] > 0) == y).double().mean()


def test_a_finalized_model_keeps_the_bn_gain_when_saved_and_reloaded(shifted, tmp_path):
    model, x, y = shifted
    keys = pt.KeyParameters(model, "norm")
    holder = pt.DataHolder(keys, x[:300], y[:300], batch_stats=64)
    save_file(holder.finalize(pt.baselines.ini(keys)).state_dict(), tmp_path / "model.safetensors")
    reloaded = mlp(4, 12).eval()
    reloaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert accuracy(keys.model, x[300:], y[300:]) < 0.6 < 0.9 < accuracy(reloaded, x[300:], y[300:])


def test_finalize_writes_the_statistics_of_the_whole_support_set(shifted):
    model, x, y = shifted
    keys, x = pt.KeyParameters(model, "norm"), x[x[:, 0].argsort()]  # batches that differ from one another
    final = pt.DataHolder(keys, x, y, batch_stats=77).finalize(keys.vector())
    inputs = model[0](x).detach()
    torch.testing.assert_close(final[1].running_mean, inputs.mean(dim=0))
    torch.testing.assert_close(final[1].running_var, inputs.var(dim=0, correction=0))


def test_with_one_batch_the_finalized_model_is_the_one_that_was_scored(shifted):
    model, x, y = shifted
    keys = pt.KeyParameters(model, "norm")
    holder = pt.DataHolder(keys, x, y, metric=lambda outputs, _: outputs.square().mean(), digits=None, batch_stats=600)
    theta = pt.PPS(keys).ask()[0]
    assert holder(theta[None]).item() == pytest.approx(
        predict(holder.finalize(theta), x).square().mean().item(), rel=1e-4
    )


def test_opt_learns_from_the_labels(shifted):
    model, x, y = shifted
    keys = pt.KeyParameters(model, "last")
    x = (x - 3) / 2
    theta = pt.baselines.opt(keys, x, ~y, epochs=20, rate=0.05)
    assert accuracy(keys.model, x, ~y) < 0.1 and accuracy(keys.apply(theta), x, ~y) > 0.9


def test_tent_makes_predictions_more_confident(shifted):
    model, x, y = shifted
    keys = pt.KeyParameters(model, "norm")

    def entropy(outputs, _):
        return torch.distributions.Bernoulli(logits=outputs).entropy().mean()

    observer = pt.DataHolder(keys, x, y, metric=entropy, digits=None, batch_stats=200)
    before, after = observer(torch.stack([keys.vector(), pt.baselines.tent(keys, x, epochs=10, rate=0.01)]))
    assert after < 0.8 * before
