"""Faster implementations of a transformer's operations."""
