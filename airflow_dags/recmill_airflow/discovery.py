"""Makes a DAG of each pipeline file. A broken file gives a DAG that says why, and does not affect the others."""

import glob
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException

from recmill_airflow.daily import daily_dag
from recmill_airflow.settings import Settings


def dags_of(patterns: Sequence[str]) -> dict[str, DAG]:
    """The DAGs by their ids. Each of `patterns` is a pipeline file, a folder of them or a glob."""
    dags: dict[str, DAG] = {}
    path_by_name: dict[str, Path] = {}
    for path in dict.fromkeys(file for pattern in patterns for file in _files(pattern)):
        try:
            settings = Settings.read(path)
            if path_by_name.setdefault(settings.name, path) != path:
                raise ValueError(f"{path_by_name[settings.name]} has the name {settings.name} too")
            dag = daily_dag(settings)
        except Exception as error:
            dag = _error_dag(path, f"{path} cannot be used: {error}")
        dags[dag.dag_id] = dag
    return dags


def _files(pattern: str) -> Iterator[Path]:
    pattern = str(Path(pattern.strip()).expanduser().absolute())
    for path in map(Path, sorted(glob.glob(pattern)) or [pattern]):
        yield from sorted([*path.glob("*.yaml"), *path.glob("*.yml")]) if path.is_dir() else [path]


def _error_dag(path: Path, problem: str) -> DAG:
    name = re.sub(r"[^\w.-]", "_", path.stem) + "_" + hashlib.sha256(bytes(path)).hexdigest()[:6]
    with DAG(f"recmill_broken_{name}", description=problem, schedule=None, tags=["recmill", "broken"]) as dag:

        @task
        def explain() -> None:
            raise AirflowFailException(problem)

        explain()
    return dag
