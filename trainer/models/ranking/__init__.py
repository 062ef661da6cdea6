"""Ranking models with one head for all tasks. Each file is one `model.type`, except `wide`, a part that three share."""
