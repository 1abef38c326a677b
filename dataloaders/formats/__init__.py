"""Parses rows of any supported format into examples."""
