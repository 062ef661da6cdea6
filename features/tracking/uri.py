"""Where a pipeline's MLflow is, which Spark's scoring job must know as well as the trainer."""

import os
from pathlib import Path


def resolve_tracking_uri(pipeline_file: Path, stated: str | None) -> str:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    uri = stated or "sqlite:///mlflow.db"
    return f"sqlite:///{pipeline_file.parent / uri.removeprefix('sqlite:///')}" if uri.startswith("sqlite:///") else uri
