"""The feedback paper's network for review ratings."""

import torch
from torch import Tensor, nn


class TextCNN(nn.Module):
    """An embedding, three convolutions over 3, 4 and 5 words, and a linear layer. Token 0 is padding."""

    def __init__(self, tokens: int, width: int, filters: int, classes: int = 5) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, filters, words, padding=2) for words in (3, 4, 5))
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(3 * filters, classes)
        # The paper's sigma of 0.1 is meant for weights of ordinary size, not for torch's default of 1.
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        words = (self.embedding(tokens) * (tokens != 0).unsqueeze(-1)).transpose(1, 2)
        strongest = [convolution(words).amax(dim=2) for convolution in self.convolutions]
        return self.head(self.dropout(torch.cat(strongest, dim=1).relu()))
