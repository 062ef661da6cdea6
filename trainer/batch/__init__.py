"""The arrays that a model takes, in training and in serving alike."""
