"""Feature types whose computation the user writes, in SQL or in Python."""
