"""Where a pipeline's MLflow database and artifacts are. Both the trainer and Spark's scoring job need this."""
