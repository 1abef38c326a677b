"""Reads rows from files, the Hub and functions."""
