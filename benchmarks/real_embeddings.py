"""Real embeddings for the audit's benchmark. The models come from the Hugging Face hub."""

import numpy as np
import torch

from planted_leaks import Case
from privtune import data

ROWS = 1000


@torch.no_grad()
def faces(root: str | None) -> dict[str, Case]:
    """DINOv2's class token for FairFace's first training images, at 56 pixels."""
    from transformers import AutoModel

    part, model = data.load("fairface", root, size=56, train=ROWS, validation=1)["train"], "facebook/dinov2-small"
    network = AutoModel.from_pretrained(model).eval()
    images = (torch.tensor(part.x) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = torch.cat([network(batch.permute(0, 3, 1, 2)).pooler_output for batch in images.split(100)]).numpy()
    return {f"DINOv2, {name}": Case(x, part.attributes[name], None) for name in ("gender", "race")}


@torch.no_grad()
def sentences(root: str | None) -> dict[str, Case]:
    """MiniLM's mean token for a sentence about each of Adult's first people, which names neither sex nor income."""
    from transformers import AutoModel, AutoTokenizer

    part, model = data.load("adult", root)["all"], "sentence-transformers/all-MiniLM-L6-v2"
    network, tokenizer = AutoModel.from_pretrained(model).eval(), AutoTokenizer.from_pretrained(model)
    people, batches = part.x[:ROWS], []
    texts = [
        f"Aged {p.age}, {p.education}, works {p.hoursperweek} hours in {p.occupation}" for p in people.itertuples()
    ]
    for start in range(0, ROWS, 100):
        tokens = tokenizer(texts[start : start + 100], padding=True, return_tensors="pt")
        mask = tokens.attention_mask[..., None]
        batches.append((network(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    x = torch.cat(batches).numpy()
    labels = {"sex": (people.sex == "male").to_numpy(np.int64), "income": part.y[:ROWS]}
    return {f"MiniLM, {name}": Case(x, each, None) for name, each in labels.items()}
