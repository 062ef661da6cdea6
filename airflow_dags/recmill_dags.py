"""An Airflow DAG for each pipeline file in RECMILL_PIPELINES, and in the folder `pipelines` beside this file."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))  # this folder may lie anywhere below Airflow's own

from recmill_airflow.discovery import dags_of  # noqa: E402

given = [each for each in os.environ.get("RECMILL_PIPELINES", "").split(",") if each.strip()]
globals().update(dags_of([*given, *[str(HERE / "pipelines")] * (HERE / "pipelines").is_dir()]))
