"""Models that cannot be traced still reuse what comes before the first changed module."""

import pytest
import torch
from torch import nn

import privtune as pt
from privtune.inputs import call, main_output
from test_evaluation import count_rows, signature

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def walked(keys, x, rows, **options):
    """A holder after it has varied each key tensor, last to first and back, and matched a plain loop each time."""
    holder = pt.DataHolder(keys, x, torch.zeros(rows), metric=signature, digits=None, **options)
    theta, parts, plain = keys.vector(), list(keys.layers.values()), keys.apply(keys.vector())
    for part in [*reversed(parts), *parts[1::2], slice(None)]:
        candidates = theta.repeat(2, 1)
        candidates[:, part] += 0.1 * torch.randn_like(candidates[:, part])
        for theta, score in zip(candidates, holder(candidates), strict=True):
            nn.utils.vector_to_parameters(theta.clone(), keys.parameters(plain))
            with torch.no_grad():
                assert score == pytest.approx(signature(main_output(call(plain, x)), None).item(), rel=1e-4, abs=1e-5)
    return holder


def transformer(name, layers=2):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2, "initializer_range": 0.5}
    if name == "ViT":
        config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=8, **sizes)
        return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(12, 3, 8, 8)}
    config = getattr(transformers, f"{name}Config")(vocab_size=20, intermediate_size=8, pad_token_id=0, **sizes)
    mask = (torch.arange(5) < torch.randint(2, 6, (12, 1))).long()
    x = {"input_ids": torch.randint(1, 20, (12, 5)) * mask, "attention_mask": mask}
    return transformers.AutoModelForSequenceClassification.from_config(config), x


@pytest.mark.parametrize("select", ["last", "norm"])
@pytest.mark.parametrize("name", ["Bert", "GPT2", "ViT"])
def test_transformers_match_a_plain_loop(name, select):
    model, x = transformer(name)
    walked(pt.KeyParameters(model, select), x, 12)


def test_a_timm_model_matches_a_plain_loop():
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=2, num_heads=2, num_classes=3)
    walked(pt.KeyParameters(model, ["blocks.1.norm2", "last"]), torch.randn(12, 3, 8, 8), 12)


@pytest.mark.parametrize(("select", "passes"), [("last", 1), ("bert.encoder.layer.5.output.LayerNorm", 1), ("norm", 8)])
def test_the_layers_before_the_keys_run_once(select, passes):
    model, x = transformer("Bert", layers=6)
    seen, keys = count_rows(model.bert.encoder.layer[4].intermediate), pt.KeyParameters(model, select)
    holder = pt.DataHolder(keys, x, torch.zeros(12), metric="neg_log_loss", digits=None)
    seen.clear()
    pt.tune(pt.PPS(keys, batch_size=4), holder, 8)
    assert sum(seen) == 12 * passes


def test_the_cache_does_not_grow_with_the_layers_that_are_skipped():
    def cached(layers):
        model, x = transformer("Bert", layers)
        return walked(pt.KeyParameters(model, f"*.{layers - 1}.output.dense.bias"), x, 12)._evaluator.cache.used

    assert cached(2) == cached(5)


def test_torchs_own_transformer_is_looked_into():
    model = nn.Sequential(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2))
    seen, keys = count_rows(model[0].layers[0].linear1), pt.KeyParameters(model, "0.layers.1.norm2")
    holder = walked(keys, torch.randn(9, 5, 4), 9)
    seen.clear()
    holder(pt.PPS(keys).ask())
    assert not seen


class Untraceable(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.a, self.b, self.c = way, nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        odd = bool((x == 7).any())  # only in a late row, which the holder's check does not see
        h = self.a(x)
        if self.way == "adds in place":
            h += self.b(h)
        elif self.way == "uses an old result again":
            h = self.b(self.b(h)) * h.tanh()
        elif self.way == "reads the last layer early for some rows" and odd:
            h = self.b(h * self.c.weight.sum())
        elif self.way == "takes another path for some rows":
            h = self.a(self.b(h)) if odd else self.b(h)
        out = self.c(h)
        return out.mul_(2) if self.way == "changes the output for some rows" and odd else out


@pytest.mark.parametrize("select", ["c", ["b", "c"]])
@pytest.mark.parametrize(
    "way",
    [
        "adds in place",
        "uses an old result again",
        "reads the last layer early for some rows",
        "takes another path for some rows",
        "changes the output for some rows",
    ],
)
def test_awkward_code(way, select):
    x = torch.randn(20, 4)
    x[-1, 0] = 7
    walked(pt.KeyParameters(Untraceable(way), select), x, 20)


class Stashing(nn.Linear):
    def forward(self, x):
        self.seen = x if x.sum() < 1e9 else None
        return super().forward(x)


class ReadsAStash(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Stashing(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.b(self.a(x)) + self.a.seen


def test_a_model_that_cannot_be_resumed_says_so_and_is_still_right():
    with pytest.warns(UserWarning, match="whole pass"):
        walked(pt.KeyParameters(ReadsAStash(), "b"), torch.randn(20, 4), 20, memory=2000)
