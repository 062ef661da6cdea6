"""Computes features from raw rows, for the Spark job, the stream and the server alike."""
