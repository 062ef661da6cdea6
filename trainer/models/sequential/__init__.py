"""Models that attend over a user's timeline of events."""
