"""Arrow columns as typed values: ids, numbers, times, ragged arrays and hashed keys."""
