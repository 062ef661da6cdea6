"""A pipeline's registered model in MLflow: its versions, and which is the champion."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from sqlalchemy.exc import SQLAlchemyError

from features.errors import RecmillError, nearest
from trainer.serving.devices import Devices
from trainer.serving.recommender import scorer_of
from trainer.serving.scorer import Scorer
from trainer.serving.stored import RECORD, Export
from trainer.settings import Pipeline
from trainer.tracking.artifacts import files_in, register_locations

CHAMPION = "champion"
FORGOTTEN = "forgotten"
"""The tag with the number of the last request to forget that a version is clean of."""
_TURN = threading.RLock()


@dataclass(frozen=True)
class Version:
    number: int
    run_id: str
    tags: Mapping[str, str] = field(compare=False)

    @classmethod
    def of(cls, found: Any) -> "Version":
        return cls(int(found.version), found.run_id, dict(found.tags))


def plain(error: Exception | str) -> str:
    """Its first line, without passwords."""
    return re.sub(r"://[^/@\s]*@", "://", (str(error).strip().splitlines() or [repr(error)])[0])


@contextmanager
def connected(uri: str | None) -> Iterator[MlflowClient]:
    """Points MLflow's global functions at `uri` for a while, and gives its complaints as plain errors.

    Threads take turns. Otherwise one would take the other's URI for the process's own, and put it back for good.
    """
    with _TURN, _pointed_at(uri) as client:
        yield client


@contextmanager
def _pointed_at(uri: str | None) -> Iterator[MlflowClient]:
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
        raise RecmillError(plain(f"MLflow at {uri}: {error}")) from error
    finally:
        # Setting the URI also sets the variable, which would outrank the next pipeline's own setting.
        mlflow.set_tracking_uri(previous or None)
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update({"MLFLOW_TRACKING_URI": variable} if variable else {})


def open_export(uri: str, tracking_uri: str | None = None) -> Export:
    """Reads its record. Its other files are fetched as they are needed."""
    if Path(uri).is_dir():
        return _export_in(LocalArtifactRepository(str(Path(uri).absolute())), uri)
    if ":/" not in uri:
        raise RecmillError(
            f'"{uri}" is not a model. Give a folder, or a URI such as models:/NAME/3 or models:/NAME@champion.'
        )
    with connected(tracking_uri) as client:
        return _export_in(get_artifact_repository(_place_of(client, uri)), uri)


def _place_of(client: MlflowClient, uri: str) -> str:
    """MLflow would resolve a run's model anew for each file, against whichever server is then set."""
    if not (named := re.fullmatch(r"runs:/(\w+)/([\w.-]+)/?", uri)):
        return uri
    run = client.get_run(named[1]).info
    own = f"name = '{named[2]}' and source_run_id = '{named[1]}'"
    logged = client.search_logged_models([run.experiment_id], own)
    return str(logged[0].artifact_location) if logged else f"{run.artifact_uri}/{named[2]}"


def load_scorer(uri: str, tracking_uri: str | None = None, devices: Devices | None = None) -> Scorer:
    """Opens an export with the installed code, rather than the copy that it carries."""
    return scorer_of(open_export(uri, tracking_uri), devices)


def _export_in(repository: ArtifactRepository, uri: str) -> Export:
    try:
        for folder in (*(f"artifacts/{name}" for name in files_in(repository, "artifacts").names()), ""):
            if RECORD in (files := files_in(repository, folder)).names():
                return Export(files)
    except OSError as error:
        raise RecmillError(f"Cannot fetch the files of {uri}: {error}") from None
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

    def versions(self, tags: Mapping[str, str] | None = None, most: int = 10_000) -> list[Version]:
        """Those that have all of these tags, the newest first."""
        if self.database and not self.database.exists():
            return []
        conditions = [f"name = '{self.name}'", *(f"tags.{key} = '{value}'" for key, value in (tags or {}).items())]
        with connected(self.uri) as client:
            return list(
                map(Version.of, client.search_model_versions(" and ".join(conditions), most, ["version_number DESC"]))
            )

    def unregistered(self) -> list[str]:
        """The ids of the experiment's logged models that are none of these versions, as a killed job leaves them."""
        if self.database and not self.database.exists():
            return []
        with connected(self.uri) as client:
            if not (experiment := client.get_experiment_by_name(self.name)):
                return []
            logged = mlflow.search_logged_models([experiment.experiment_id], output_format="list")
            sources = {own.source for own in client.search_model_versions(f"name = '{self.name}'")}
        return sorted(own.model_id for own in logged if f"models:/{own.model_id}" not in sources)

    def newest(self) -> Version | None:
        return next(iter(self.versions(most=1)), None)

    def aliases(self) -> dict[str, int]:
        if not self.newest():
            return {}
        with connected(self.uri) as client:
            return {alias: int(number) for alias, number in client.get_registered_model(self.name).aliases.items()}

    def version(self, number: int) -> Version:
        with connected(self.uri) as client:
            return Version.of(client.get_model_version(self.name, str(number)))

    def champion(self) -> Version | None:
        return self.version(number) if (number := self.aliases().get(CHAMPION)) else None

    def alias_uri(self, alias: str = CHAMPION) -> str:
        """Of the version that has the alias now."""
        if number := (aliases := self.aliases()).get(alias):
            return f"models:/{self.name}/{number}"
        if aliases and alias != CHAMPION:
            raise RecmillError(f'{self.name} has no alias "{alias}". {nearest(alias, aliases, "aliases")}')
        newest = self.newest()
        fix = (
            f"Run recmill promote, or give --model models:/{self.name}/{newest.number}" if newest else "Run recmill run"
        )
        raise RecmillError(f"{self.name} has no {alias} yet. {fix}.")

    def metrics(self, version: Version) -> dict[str, float]:
        with connected(self.uri) as client:
            return dict(client.get_run(version.run_id).data.metrics)

    def document(self, run_id: str, name: str) -> dict[str, Any]:
        """A JSON artifact of a run, or nothing if it has none of that name."""
        with tempfile.TemporaryDirectory() as folder:
            client = MlflowClient(self.uri)
            if all(each.path != name for each in client.list_artifacts(run_id)):
                return {}
            return dict(json.loads(Path(client.download_artifacts(run_id, name, folder)).read_bytes()))

    def slices(self, version: Version) -> dict[str, Any]:
        with connected(self.uri):
            return self.document(version.run_id, "slices.json")

    def export(self, version: Version) -> Export:
        return open_export(f"models:/{self.name}/{version.number}", self.uri)

    def attach(self, version: Version, name: str, content: Mapping[str, Any]) -> None:
        """Adds a JSON artifact to its run."""
        with connected(self.uri) as client:
            client.log_text(version.run_id, json.dumps(content, indent=1), name)

    def finish(self, version: Version) -> None:
        """For a run whose job ended just after it had registered."""
        with connected(self.uri) as client:
            if client.get_run(version.run_id).info.status != "FINISHED":
                client.set_terminated(version.run_id)

    def tag(self, version: Version, tags: Mapping[str, Any]) -> None:
        with connected(self.uri) as client:
            for key, value in tags.items():
                if version.tags.get(key) != str(value):
                    client.set_model_version_tag(self.name, str(version.number), key, str(value))

    def set_alias(self, alias: str, version: Version) -> None:
        with connected(self.uri) as client:
            client.set_registered_model_alias(self.name, alias, str(version.number))
