"""The `name` and the `airflow:` section of a pipeline file, read without recmill, which the scheduler lacks."""

import shlex
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.json_schema import SkipJsonSchema

Command = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


def _check_aliases(text: bytes) -> None:
    """Raises if the YAML's aliases expand to too many values, which it counts without building them.

    Nested aliases multiply, so ten lines can stand for gigabytes.
    """
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            size_by_anchor[anchor] = total - start
        total += size_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > max(2_000_000, 20 * len(text)):
            raise ValueError("its aliases repeat too many values. Use fewer aliases within anchors")


class AirflowSection(BaseModel):
    """A block of settings that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class WaitSettings(AirflowSection):
    """How the task `wait_for_data` decides that a day's raw data is complete."""

    marker: str | None = None
    """A file, such as `_SUCCESS`, that the day's folders must have. It replaces `ready.marker` for this task only."""
    settle_minutes: float = Field(10, ge=0)
    """Without a marker: how long the day must have been over, and its files unchanged, before it counts as complete."""
    poll_minutes: float = Field(5, gt=0)
    """The time between checks. The task frees its worker slot in between."""
    timeout_hours: float = Field(20, gt=0)
    """How long to wait before the task fails."""


class SparkSettings(AirflowSection):
    """How the tasks `features` and `score` are submitted to Spark."""

    conn_id: str = "spark_default"
    """The id of Airflow's Spark connection, which names the master. The connection must exist."""
    conf: dict[str, str | int | float | bool] = Field({})
    """Spark properties, as for `spark-submit --conf`."""
    scripts: str | None = None
    """The folder in which the driver finds `fg.py` and `score.py`, for cluster mode.

    If unset, they are taken from the recmill that is installed on the Airflow worker.
    """
    pipeline: str | None = None
    """The path at which the driver finds the pipeline file, for cluster mode. If unset, it is the worker's path."""
    options: dict[str, Any] = Field({})
    """Further arguments of `SparkSubmitOperator`, such as `archives` and `files`."""


class TrainSettings(AirflowSection):
    """Where the task `train` runs: on an Airflow worker, through another command, or in a Kubernetes pod."""

    command: Command | None = None
    """The command to run in place of `recmill`, such as `ssh gpu1 /opt/recmill/bin/recmill`."""
    pod: dict[str, Any] | None = None
    """Arguments of `KubernetesPodOperator`, such as `image`. If set, training runs in that pod.

    It needs Airflow's Kubernetes provider. Tests build this task, but it has never been run on Kubernetes.
    """
    pipeline: str | None = None
    """The path of the pipeline file where training runs. If unset, it is the worker's path."""
    arguments: Command = Field([])
    """Further options of `recmill train`, such as `--nproc 8`."""
    queue: str | None = None
    """The Airflow queue of the task, for example one that only GPU workers listen to."""
    pool: str | None = None
    """The Airflow pool of the task, which limits how many trainings run at once."""


class Settings(AirflowSection):
    """The settings of the pipeline's daily Airflow DAG, which is named `recmill_<name>`.

    Only Airflow reads this section, and recmill's commands ignore it. If it has a mistake, Airflow lists a DAG named
    `recmill_broken_…` whose description gives the cause.

    ```yaml
    airflow:
      start: 2025-03-03
      bin: /opt/recmill/bin
      wait: {marker: _SUCCESS}
      spark: {conf: {spark.executor.memoryOverhead: 8g}}
    ```
    """

    name: SkipJsonSchema[str] = Field(pattern=r"^\w[\w.-]*$")
    """The pipeline's top-level `name`."""
    path: SkipJsonSchema[Path]
    """The pipeline file."""
    start: date | None = None
    """The first day of data. Airflow catches up from there, with one run for each day.

    If unset, the DAG begins with yesterday.
    """
    end: date | None = None
    """The last day of data. If unset, the DAG keeps running every day."""
    timezone: str = "UTC"
    """The time zone in which a day ends and its run starts. Set it to the same value as `source.timezone`."""
    bin: str | None = None
    """The folder that has `recmill` and `spark-submit`, if they are not on the worker's `PATH`.

    A relative path starts at the pipeline file's folder.
    """
    retries: int = Field(2, ge=0)
    """How often a failed task is tried again. A day that fails the quality gate is not retried."""
    retry_minutes: float = Field(5, ge=0)
    """The time before each retry."""
    score: bool = False
    """Adds the task `score`, which scores the day's rows with the champion and writes them to the store's `scores/`."""
    alert: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    """A function that Airflow can import, as `module:function`. If unset, alerts are only logged.

    It is called with one text when a task fails, a version is refused, or a broken day stops training.
    """
    wait: WaitSettings = WaitSettings()
    """How to wait for a day's raw data."""
    spark: SparkSettings = SparkSettings()
    """How the tasks `features` and `score` are submitted to Spark."""
    train: TrainSettings = TrainSettings()
    """Where to train."""

    @field_validator("timezone")
    @classmethod
    def _require_known_zone(cls, zone: str) -> str:
        try:
            return ZoneInfo(zone).key
        except (KeyError, OSError):
            raise ValueError(f'"{zone}" is not a time zone') from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a pipeline file. Raises ValueError or OSError."""
        try:
            _check_aliases(path.read_bytes())
            # Names and dates are read as the text that they are written as, like the rest of recmill does.
            content, texts = (yaml.load(path.read_bytes(), loader) for loader in (yaml.SafeLoader, yaml.BaseLoader))
            if not isinstance(content, dict) or not isinstance(section := content.get("airflow") or {}, dict):
                raise ValueError("expected keys and values")
            return cls.model_validate(section | {"name": texts.get("name"), "path": path})
        except yaml.YAMLError as error:
            raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
        except ValidationError as error:
            places = [(".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()]
            messages = [f"{key}: {why}" if key == "name" else f"airflow.{key}: {why}" for key, why in places]
            raise ValueError("; ".join(messages)) from None

    def midnight(self, day: date) -> datetime:
        """The start of a day in the DAG's time zone."""
        return datetime(day.year, day.month, day.day, tzinfo=ZoneInfo(self.timezone))

    @property
    def folder_of_commands(self) -> Path | None:
        """`bin`, which may be relative to the pipeline file."""
        return self.path.parent / Path(self.bin).expanduser() if self.bin else None
