"""Ranking models with one head."""
