"""Feature types that are computed from one input of the same row."""
