"""Feature types that cross, compare or look up several inputs of the same row."""
