"""Scores a model on stored rows, for its metrics."""
