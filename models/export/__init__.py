"""Saves trained models and adapters."""
