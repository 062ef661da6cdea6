"""Trains models on the store's partitions, and evaluates, exports, registers and serves them.

Each folder's `__init__.py` maps it. To follow a training job, read `jobs/fit.py`, `loop/trainer.py`,
`step/train_step.py` and then an objective. `families/` says which classes each kind of model uses.
"""

import os

# Tells this package from the unrelated one of the same name on PyPI.
PART_OF_RECMILL = True

# MLflow reads these when it is imported. recmill makes no outbound calls that a pipeline file did not ask for.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its seven take four minutes to find a server gone
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")  # a bar for each small file of a model
