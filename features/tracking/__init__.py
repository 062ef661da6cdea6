"""Finds a pipeline's MLflow database and artifacts without importing MLflow, for the trainer and Spark's scoring."""
