"""Evaluates the replies that a model generates."""
