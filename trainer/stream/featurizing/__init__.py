"""Computes the same features and labels as the Spark job, without Spark.

- `side_tables`, `point_in_time`, `deduplication`: the state that joins, point-in-time features and `unique:` need.
- `featurizer`: from raw rows to rows to train on.
"""
