"""Loads a model onto a backend and runs micro-batches through it."""
