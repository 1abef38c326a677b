"""Loads, runs and saves models. Nothing here depends on a loss."""
