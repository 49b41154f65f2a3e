"""The feedback paper's network for review ratings."""

import torch
from torch import Tensor, nn


class TextCNN(nn.Module):
    """An embedding, three convolutions over 3, 4 and 5 words, and a linear layer. Token 0 is padding."""

    def __init__(self, tokens: int, width: int, filters: int, classes: int = 5) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        # Two-dimensional convolutions take the embeddings as they lie in memory, which saves copying them.
        self.convolutions = nn.ModuleList(nn.Conv2d(width, filters, (1, n), padding=(0, 2)) for n in (3, 4, 5))
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(3 * filters, classes)
        # The paper's sigma of 0.1 is meant for weights of ordinary size, not for torch's default of 1.
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        words = (self.embedding(tokens) * (tokens != 0).unsqueeze(-1)).unsqueeze(1).permute(0, 3, 1, 2)
        strongest = [convolution(words).permute(0, 2, 3, 1).amax(dim=(1, 2)) for convolution in self.convolutions]
        return self.head(self.dropout(torch.cat(strongest, dim=1).relu()))
