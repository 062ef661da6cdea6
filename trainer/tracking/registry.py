"""A pipeline's registered model in MLflow: its versions, and which is the champion."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from features.errors import RecmillError
from trainer.serving.scorer import RECORD, Scorer
from trainer.settings import Pipeline
from trainer.tracking.artifacts import register_locations

CHAMPION = "champion"


@dataclass(frozen=True)
class Version:
    number: int
    run_id: str

    @classmethod
    def of(cls, found: Any) -> "Version":
        return cls(int(found.version), found.run_id)


@contextmanager
def connected(uri: str | None) -> Iterator[MlflowClient]:
    """Points MLflow's global functions at `uri` for a while, and gives its complaints as plain errors."""
    variable, previous = (
        os.environ.get("MLFLOW_TRACKING_URI"),
        mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri(),
    )
    register_locations()
    uri = uri or mlflow.get_tracking_uri()
    mlflow.set_tracking_uri(uri)
    try:
        yield MlflowClient()
    except (MlflowException, SQLAlchemyError) as error:
        reason = re.sub(r"://[^/@\s]*@", "://", f"MLflow at {uri}: {str(error).splitlines()[0]}")
        raise RecmillError(reason) from error
    finally:
        # Setting the URI also sets the variable, which would outrank the next pipeline's own setting.
        mlflow.set_tracking_uri(previous or None)
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update({"MLFLOW_TRACKING_URI": variable} if variable else {})


def load_scorer(uri: str, tracking_uri: str | None = None) -> Scorer:
    """Opens an export with the installed code, rather than the copy that it carries."""
    if Path(uri).is_dir():
        return _open(Path(uri), uri)
    if ":/" not in uri:
        raise RecmillError(
            f'"{uri}" is not a model. Give a folder, or a URI such as models:/NAME/3 or models:/NAME@champion.'
        )
    with connected(tracking_uri), tempfile.TemporaryDirectory() as folder:
        try:
            return _open(Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder)), uri)
        except OSError as error:
            raise RecmillError(f"Cannot fetch the files of {uri}: {error}") from None


def _open(folder: Path, uri: str) -> Scorer:
    if record := next(folder.glob(f"artifacts/*/{RECORD}"), None) or next(folder.glob(RECORD), None):
        return Scorer(record.parent)
    raise RecmillError(f"{uri} is not a recmill model: it has no {RECORD}.")


class Registry:
    def __init__(self, pipeline: Pipeline) -> None:
        self.name, self.uri, self.chosen_artifacts = (
            pipeline.data.name,
            pipeline.tracking_uri,
            pipeline.tracking.artifacts,
        )

    @property
    def artifacts(self) -> str | None:
        """Where a new experiment keeps its artifacts. Beside SQLite, MLflow would take today's working folder."""
        if not (
            root := self.chosen_artifacts or (self.database and str(self.database.absolute().parent / "mlartifacts"))
        ):
            return None
        base, mark, query = (root if "://" in root else Path(root).as_uri()).partition("?")
        return f"{base.rstrip('/')}/{self.name}{mark}{query}"

    @property
    def database(self) -> Path | None:
        """The SQLite file, if MLflow keeps its records in one."""
        return Path(self.uri.removeprefix("sqlite:///")) if self.uri.startswith("sqlite:///") else None

    def newest(self, **tags: str) -> Version | None:
        """The newest version that has all of these tags."""
        if self.database and not self.database.exists():
            return None
        conditions = [f"name = '{self.name}'", *(f"tags.{key} = '{value}'" for key, value in tags.items())]
        with connected(self.uri) as client:
            found = client.search_model_versions(" and ".join(conditions), 1, ["version_number DESC"])
        return Version.of(found[0]) if found else None

    def champion(self) -> Version | None:
        if not self.newest():
            return None
        with connected(self.uri) as client:
            number = client.get_registered_model(self.name).aliases.get(CHAMPION)
            return Version.of(client.get_model_version(self.name, number)) if number else None

    def champion_uri(self) -> str:
        if champion := self.champion():
            return f"models:/{self.name}/{champion.number}"
        newest = self.newest()
        fix = (
            f"Run recmill promote, or give --model models:/{self.name}/{newest.number}" if newest else "Run recmill run"
        )
        raise RecmillError(f"{self.name} has no champion yet. {fix}.")

    def metrics(self, version: Version) -> dict[str, float]:
        with connected(self.uri) as client:
            return dict(client.get_run(version.run_id).data.metrics)

    def slices(self, version: Version) -> dict[str, Any]:
        with connected(self.uri) as client:
            if all(each.path != "slices.json" for each in client.list_artifacts(version.run_id)):
                return {}
            return dict(mlflow.artifacts.load_dict(f"runs:/{version.run_id}/slices.json"))

    def scorer(self, version: Version) -> Scorer:
        return load_scorer(f"models:/{self.name}/{version.number}", self.uri)

    def record_verdict(self, version: Version, promoted: bool, reason: str) -> None:
        with connected(self.uri) as client:
            client.set_model_version_tag(self.name, str(version.number), "gate", "passed" if promoted else "refused")
            client.set_model_version_tag(self.name, str(version.number), "gate_reason", reason)
            if promoted:
                client.set_registered_model_alias(self.name, CHAMPION, str(version.number))
