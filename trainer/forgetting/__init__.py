"""Removes the ids that `recmill forget` was given from models: from `checkpoints`, and from registered `versions`."""
