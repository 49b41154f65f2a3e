"""Choose a vocabulary from source texts alone, and turn texts into token numbers."""

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import chi2
from torch import Tensor

from privtune.data.base import Part
from privtune.errors import InputError

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
_LEAST_REVIEWS = 5


def vocabulary(source: Part, size: int, kind: str) -> list[str]:
    """`size` of the words that occur in five or more texts.

    The "good" ones depend most on the rating, by a chi-squared test. The "bad" ones are drawn at random.
    """
    if kind not in ("good", "bad"):
        raise InputError(f"Unknown vocabulary '{kind}'. Use 'good' or 'bad'.")
    counter = CountVectorizer(analyzer=str.split, binary=True, min_df=_LEAST_REVIEWS)
    present = counter.fit_transform(source.x)
    words = counter.get_feature_names_out()
    if size > len(words):
        raise InputError(f"Only {len(words)} words occur in {_LEAST_REVIEWS} source texts. Ask for fewer than {size}.")
    merit = chi2(present, source.y)[0].round(6) if kind == "good" else np.random.default_rng(0).random(len(words))
    return sorted(words[np.argsort(-merit, kind="stable")[:size]])


def token_count(words: int) -> int:
    """The rows that an embedding needs for a vocabulary of this size."""
    return FIRST_WORD + words


def encode(texts: list[str], words: list[str], length: int) -> Tensor:
    """The first `length` words of each text as token numbers [texts, length]."""
    numbers = {word: number for number, word in enumerate(words, FIRST_WORD)}
    tokens = np.full((len(texts), length), PADDING)
    for row, text in zip(tokens, texts, strict=True):
        found = [numbers.get(word, UNKNOWN) for word in text.split(maxsplit=length)[:length]]
        row[: len(found)] = found
    return torch.from_numpy(tokens)
