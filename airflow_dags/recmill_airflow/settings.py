"""The `name` and the `airflow:` section of a pipeline file, read without recmill, which the scheduler lacks."""

import shlex
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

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
    """A block of settings that refuses unknown keys. docs/airflow.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class WaitSettings(AirflowSection):
    """`airflow.wait`: how the sensor waits for a day's data."""

    marker: str | None = None
    settle_minutes: float = Field(10, ge=0)
    poll_minutes: float = Field(5, gt=0)
    timeout_hours: float = Field(20, gt=0)


class SparkSettings(AirflowSection):
    """`airflow.spark`: how the feature and scoring jobs are submitted."""

    conn_id: str = "spark_default"
    conf: dict[str, str | int | float | bool] = Field({})
    scripts: str | None = None
    """The folder of fg.py and score.py, if it is not the one in the worker's recmill."""
    pipeline: str | None = None
    options: dict[str, Any] = Field({})
    """Further arguments of SparkSubmitOperator."""


class TrainSettings(AirflowSection):
    """`airflow.train`: where training runs, on a worker or in a Kubernetes pod."""

    command: Command | None = None
    pod: dict[str, Any] | None = None
    """Arguments of KubernetesPodOperator."""
    pipeline: str | None = None
    arguments: Command = Field([])
    queue: str | None = None
    pool: str | None = None


class Settings(AirflowSection):
    """The `airflow:` section, with the pipeline's name and the path of its file."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    path: Path
    start: date | None = None
    end: date | None = None
    timezone: str = "UTC"
    bin: str | None = None
    """The folder that has `recmill` and `spark-submit`, if they are not on the worker's PATH."""
    retries: int = Field(2, ge=0)
    retry_minutes: float = Field(5, ge=0)
    score: bool = False
    alert: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    wait: WaitSettings = WaitSettings()
    spark: SparkSettings = SparkSettings()
    train: TrainSettings = TrainSettings()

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
