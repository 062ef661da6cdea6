"""Ranking models with a tower for each task."""
