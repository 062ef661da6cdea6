"""Checks on data: whether a day has arrived, whether it looks sound, and whether a feature leaks the label."""
