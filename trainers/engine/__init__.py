"""Loads a model onto a back end and runs micro-batches through it."""
