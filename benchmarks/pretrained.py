"""Three pre-trained models under a shift, each as its last layer with the features that reach it.

Features are computed once and kept in the user's cache. The models come from the Hugging Face hub.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from platformdirs import user_cache_path
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from measure import Settings
from privtune.data.corruptions import corrupt
from privtune.data.shifts import shift
from privtune.lab.engine.units import digest
from privtune.models import fit, seeded

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "hf-hub:timm/resnet18.a1_in1k"
TOKENS, PIXELS = 48, 64
PUBLIC, SUPPORT, HOLDOUT = 100, 1000, 1500


@dataclass(frozen=True)
class Task:
    """`public` are unlabelled rows from outside the target. The first `SUPPORT` rows of `x` are the holder's."""

    name: str
    head: nn.Linear
    public: Tensor
    x: Tensor
    y: Tensor


def distilbert(settings: Settings, development: bool) -> Task:
    """Trained on film reviews. Four or five stars count as positive."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    head, model.classifier = model.classifier, nn.Identity()
    target = "electronics" if development else "watches"
    x, stars = _reviews(settings, target, DISTILBERT, lambda batch: model(**batch).logits, SUPPORT + HOLDOUT)
    other = "watches" if development else "electronics"
    public = _reviews(settings, other, DISTILBERT, lambda batch: model(**batch).logits, SUPPORT + HOLDOUT)[0][:PUBLIC]
    return Task(f"DistilBERT, film reviews to {target}", head, public, x, (stars >= 3).long())


def minilm(settings: Settings, development: bool) -> Task:
    """A head for the five ratings, on mean token embeddings."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MINILM).eval()

    def embed(batch: dict[str, Tensor]) -> Tensor:
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)

    names = ("watches", "electronics") if development else ("electronics", "watches")
    source, target = (_reviews(settings, name, MINILM, embed, SUPPORT + HOLDOUT) for name in names)
    return Task(f"MiniLM, {' to '.join(names)}", _head(*source), source[0][:PUBLIC], *target)


def resnet18(settings: Settings, development: bool) -> Task:
    """A head for clean CIFAR-10, on ImageNet features."""
    import timm

    model, data = timm.create_model(RESNET, pretrained=True, num_classes=0).eval(), settings.dataset("cifar10").load()
    mean, deviation = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))

    def embed(images: np.ndarray) -> Tensor:
        batches = torch.tensor(images).permute(0, 3, 1, 2).split(100)
        return torch.cat(
            [model((functional.interpolate(b / 255, PIXELS, mode="bilinear") - mean) / deviation) for b in batches]
        )

    def block(number: int, name: str, change: Callable[[np.ndarray], np.ndarray]) -> tuple[Tensor, Tensor]:
        rows = slice(number * (SUPPORT + HOLDOUT), (number + 1) * (SUPPORT + HOLDOUT))
        x = _cached(f"{RESNET} {data.fingerprint} {rows} {name} {PIXELS}", lambda: embed(change(data["train"].x[rows])))
        return x, torch.tensor(data["train"].y[rows])

    source = block(0, "clean", lambda images: images)
    if development:
        name, target = "mosaic", block(1, "mosaic", lambda images: shift(images, "mosaic", np.random.default_rng(0)))
    else:
        name, target = "Gaussian noise", block(2, "noise", lambda images: corrupt(images, "gaussian_noise"))
    return Task(f"ResNet-18, clean images to {name}", _head(*source), source[0][:PUBLIC], *target)


def _reviews(settings: Settings, category: str, model: str, embed: Callable, rows: int) -> tuple[Tensor, Tensor]:
    """The features of a seeded sample of reviews, and their stars from 0 to 4."""
    from transformers import AutoTokenizer

    data = settings.dataset("amazon", rows=10_000).load()
    chosen = np.random.default_rng(0).permutation(len(data[category].y))[:rows]

    def compute() -> Tensor:
        tokenizer, texts = AutoTokenizer.from_pretrained(model), [data[category].x[row] for row in chosen]
        order = torch.tensor([len(text) for text in texts]).argsort()  # texts of like length need little padding
        options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        parts = [embed(tokenizer([texts[row] for row in batch], **options)) for batch in order.split(32)]
        return torch.cat(parts)[order.argsort()]

    return _cached(f"{model} {data.fingerprint} {category} {rows} {TOKENS}", compute), torch.tensor(
        data[category].y[chosen]
    )


@torch.no_grad()
def _cached(description: str, compute: Callable[[], Tensor]) -> Tensor:
    path = user_cache_path("privtune-benchmarks", ensure_exists=True) / f"{digest(description)}.safetensors"
    if not path.exists():
        save_file({"features": compute()}, path)
    return load_file(path)["features"]


def _head(x: Tensor, y: Tensor) -> nn.Linear:
    with seeded(0):
        head = nn.Linear(x.shape[1], int(y.max()) + 1)
    fit(
        head, x, y, torch.optim.Adam(head.parameters(), 0.01, weight_decay=1e-3), epochs=30, batch_size=100, anneal=True
    )
    return head
