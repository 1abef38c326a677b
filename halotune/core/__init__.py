"""Errors, console output and atomic writes, which every other layer uses."""
