"""Generates replies, with a local model or through a server."""
