"""Computes features from raw rows, for the Spark job, the stream and the server alike.

tables/: opens the events, side tables and outcome tables, and checks their columns and ids.
feature_engine: runs the features' operators over one table of rows.
list_features: the commonest features on Python lists, for a request's few rows.
row_pipeline: the steps from raw events to stored rows: joins, `where`, labels and features.
outcome_reader: reads an outcome's table as events.
point_in_time, timelines: what each row sees of earlier events.
fitting: vocabularies, normalizers and quantile boundaries.
key_counts: the counts from which ZCH maps are updated.
"""
