"""Turns data files into packed batches of tokens. Nothing here depends on a model."""
