"""Models that retrieve a user's items from a catalogue."""
