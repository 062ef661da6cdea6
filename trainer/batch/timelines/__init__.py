"""From a timeline's events to the sequences that a model reads, in training and in serving alike."""
