"""Spark jobs: raw events in, daily partitions and ZCH maps out. A folder imports only folders listed before it.

runtime: the session, and Python functions as Spark tasks.
planning: which days to build, why, and in which passes.
ingest: reads the events, joins them and selects their rows.
stages: fitting, point-in-time features, features, ZCH maps, outcomes, and writing partitions.
feature_job: `recmill fg`, which runs the stages and commits days.
scoring: `recmill score`.
forgetting: `recmill forget`.
fg.py, score.py: the scripts for spark-submit.
"""

PART_OF_RECMILL = True
"""Tells this package from another of the same name on the user's path."""
