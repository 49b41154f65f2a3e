"""Measure what embeddings reveal of a private attribute, and search hyper-parameters against it."""
