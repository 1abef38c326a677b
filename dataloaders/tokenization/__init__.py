"""Renders and tokenizes examples."""
