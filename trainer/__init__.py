"""Training, tracking and scoring of models on the store's partitions."""

import os

# Tells this package from the unrelated one of the same name on PyPI.
PART_OF_RECMILL = True

# MLflow reads these when it is imported. recmill makes no outbound calls that a pipeline file did not ask for.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its seven take four minutes to find a server gone
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")  # a bar for each small file of a model
