"""Writes report.html and the model card, from the files in a run's folder."""
