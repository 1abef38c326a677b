"""Backends: where the weights live, and how gradients are reduced and applied."""
