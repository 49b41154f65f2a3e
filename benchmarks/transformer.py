"""1,000 queries of DistilBERT's last layer, with the model and its tokenizer's output as they come."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import privtune as pt
from measure import Row, Settings, faster, need
from plain_loop import accuracy
from pretrained import DISTILBERT, TOKENS

ROWS, QUERIES, PLAIN_QUERIES = 200, 1000, 2


def rows(settings: Settings) -> Iterator[Row]:
    need("transformers")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    count = 8 if settings.small else ROWS
    reviews = settings.dataset("amazon", rows=2 * count).load()["watches"]
    options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    x, y = AutoTokenizer.from_pretrained(DISTILBERT)(reviews.x[:count], **options), torch.tensor(reviews.y[:count] >= 3)
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()

    def tuned() -> tuple[pt.KeyParameters, pt.DataHolder]:
        keys = pt.KeyParameters(model, "last")
        holder = pt.DataHolder(keys, x, y)
        pt.tune(pt.PPS(keys, batch_size=10), holder, QUERIES)
        return keys, holder

    @torch.no_grad()
    def plain(theta: Tensor) -> float:
        nn.utils.vector_to_parameters(theta, model.classifier.parameters())
        parts = [{name: column[start : start + 32] for name, column in x.items()} for start in range(0, count, 32)]
        return float(accuracy(torch.cat([model(**part).logits for part in parts]), y))

    ours, (keys, holder) = settings.timed(tuned)
    candidates = pt.PPS(keys, batch_size=PLAIN_QUERIES).ask()
    theirs, scores = settings.timed(lambda: [plain(theta) for theta in candidates])
    gap = (holder(candidates) - torch.tensor(scores)).abs().max()
    yield faster(
        f"{QUERIES:,} queries of DistilBERT's last layer on {count} reviews of {TOKENS} tokens",
        "A plain loop",
        ours,
        theirs * QUERIES / PLAIN_QUERIES,
        300,
        f"DistilBERT: privtune's time includes copying and checking the model. The plain loop's is that of "
        f"{PLAIN_QUERIES} queries, scaled up. On those, the scores are at most {gap * count:.0f} rows apart.",
    )
