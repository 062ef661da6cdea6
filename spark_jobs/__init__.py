"""Spark jobs: raw events in, daily partitions and ZCH maps out."""

PART_OF_RECMILL = True
"""Tells this package from another of the same name on the user's path."""
