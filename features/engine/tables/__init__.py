"""The tables that a pipeline reads, opened and checked against the columns that it needs."""
