"""Labelers score a reply or compare two: a reward model, a Python function or an LLM judge."""
