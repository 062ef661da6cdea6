"""Ranking models with a tower for each task. Each file is one `model.type`, except the shared `layers` and `base`."""
