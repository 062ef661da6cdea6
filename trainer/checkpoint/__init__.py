"""Writes checkpoints, lists them, and restores a model from one."""
