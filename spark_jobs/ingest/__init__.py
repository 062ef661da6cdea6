"""Reads the events, joins their side tables, and selects the rows to build: the row pipeline on Spark."""
