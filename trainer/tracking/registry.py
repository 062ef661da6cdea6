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
from mlflow.entities import LoggedModel
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache as repositories_by_run
from sqlalchemy.exc import SQLAlchemyError

from features.runtime.errors import RecmillError, did_you_mean
from features.runtime.redaction import redact
from features.tracking.artifact_folders import DEFAULT_ARTIFACT_FOLDER, current_artifact_uri, relocate_artifacts
from features.tracking.database import is_missing_or_empty
from features.tracking.uri import absolute_uri, require_driver, sqlite_file
from trainer.config.pipeline import Pipeline
from trainer.serving.loading import open_scorer
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import EXPORT_RECORD_FILE, Export
from trainer.serving.weights.tables import TableSharder
from trainer.tracking.artifacts import files_in, register_locations
from trainer.tracking.liveness import end_dead_runs
from trainer.tracking.schema import create_tables

CHAMPION = "champion"
FORGOTTEN = "forgotten"
"""The tag with the number of the last request to forget that a version is clean of."""
PAGE_SIZE = 10_000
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
    return redact((str(error).strip().splitlines() or [repr(error)])[0])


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
    uri = absolute_uri(uri or mlflow.get_tracking_uri())
    require_driver(uri)
    mlflow.set_tracking_uri(uri)
    try:
        if file := sqlite_file(uri):
            if is_missing_or_empty(file):
                create_tables(file)
            relocate_artifacts(file)
            repositories_by_run.clear()  # a project and its copy have the same run ids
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
        return _export_in(repository_at(client, _place_of(client, uri)), uri)


def repository_at(client: MlflowClient, uri: str) -> ArtifactRepository:
    """Within this project's folder, even if that is a read-only copy whose database still names the original."""
    repository = get_artifact_repository(uri)
    recorded = (repository.repo if isinstance(repository, ModelsArtifactRepository) else repository).artifact_uri
    current = current_artifact_uri(client.tracking_uri, recorded)
    return repository if current == recorded else get_artifact_repository(current)


def _place_of(client: MlflowClient, uri: str) -> str:
    """MLflow would resolve a run's model anew for each file, against whichever server is then set."""
    if not (named := re.fullmatch(r"runs:/(\w+)/([\w.-]+)/?", uri)):
        return uri
    run = client.get_run(named[1]).info
    own = f"name = '{named[2]}' and source_run_id = '{named[1]}'"
    logged = client.search_logged_models([run.experiment_id], own)
    return str(logged[0].artifact_location) if logged else f"{run.artifact_uri}/{named[2]}"


def load_scorer(uri: str, tracking_uri: str | None = None, sharder: TableSharder | None = None) -> Scorer:
    """Opens an export with the installed code, rather than the copy that it carries."""
    return open_scorer(open_export(uri, tracking_uri), sharder)


def _export_in(repository: ArtifactRepository, uri: str) -> Export:
    try:
        for folder in (*(f"artifacts/{name}" for name in files_in(repository, "artifacts").names()), ""):
            if EXPORT_RECORD_FILE in (files := files_in(repository, folder)).names():
                return Export(files)
    except OSError as error:
        raise RecmillError(f"Cannot fetch the files of {uri}: {error}") from None
    raise RecmillError(f"{uri} is not a recmill model: it has no {EXPORT_RECORD_FILE}.")


def search_versions(client: MlflowClient, condition: str, most: int | None = None) -> list[ModelVersion]:
    """Every page of the answer, or with `most` the newest few.

    It asks twice and keeps what either answer has, since a version that is missed may lose its files or checkpoint.
    """
    found: dict[tuple[str, str], ModelVersion] = {}
    for _ in range(2):
        token = None
        while True:
            page = client.search_model_versions(condition, most or PAGE_SIZE, ["version_number DESC"], token)
            found |= {(version.name, version.version): version for version in page}
            if most or not (token := page.token):
                break
    return list(found.values())


def versions_of_run(client: MlflowClient, run_id: str | None) -> list[ModelVersion]:
    """Under any name."""
    return search_versions(client, f"run_id = '{run_id}'") if run_id else []


def has_files_of(version: ModelVersion, model: LoggedModel) -> bool:
    """A version names a logged model by its id, by a path that holds the id, or by its run and name."""
    return model.model_id in version.source or version.source == f"runs:/{model.source_run_id}/{model.name}"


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
            root := self.chosen_artifacts or (self.database and str(self.database.parent / DEFAULT_ARTIFACT_FOLDER))
        ):
            return None
        base, mark, query = (root if "://" in root else Path(root).as_uri()).partition("?")
        return f"{base.rstrip('/')}/{self.name}{mark}{query}"

    @property
    def database(self) -> Path | None:
        """The SQLite file, if MLflow keeps its records in one."""
        return sqlite_file(self.uri)

    @property
    def unused(self) -> bool:
        """Whether its database has yet to be made."""
        return bool(self.database and is_missing_or_empty(self.database))

    def end_dead_runs(self) -> None:
        if not self.unused:
            with connected(self.uri) as client:
                end_dead_runs(client, self.name)

    def versions(self, tags: Mapping[str, str] | None = None, most: int | None = None) -> list[Version]:
        """Those that have all of these tags, the newest first."""
        if self.unused:
            return []
        conditions = [f"name = '{self.name}'", *(f"tags.{key} = '{value}'" for key, value in (tags or {}).items())]
        with connected(self.uri) as client:
            found = search_versions(client, " and ".join(conditions), most)
        return sorted(map(Version.of, found), key=lambda version: -version.number)[:most]

    def unregistered(self) -> list[str]:
        """The ids of the experiment's logged models that no version has, as a killed job leaves them."""
        if self.unused:
            return []
        with connected(self.uri) as client:
            if not (experiment := client.get_experiment_by_name(self.name)):
                return []
            logged = mlflow.search_logged_models([experiment.experiment_id], output_format="list")
            versions = search_versions(client, f"name = '{self.name}'")
            return sorted(
                model.model_id
                for model in logged
                if not any(has_files_of(version, model) for version in versions)
                # It may be registered under another name.
                and not any(has_files_of(version, model) for version in versions_of_run(client, model.source_run_id))
            )

    def newest(self) -> Version | None:
        return next(iter(self.versions(most=1)), None)

    def aliases(self) -> dict[str, int]:
        """By name and not by a search, so that an empty answer cannot pass for a model without a champion."""
        if self.unused:
            return {}
        with connected(self.uri) as client:
            try:
                model = client.get_registered_model(self.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return {}
        return {alias: int(number) for alias, number in model.aliases.items()}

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
            raise RecmillError(f'{self.name} has no alias "{alias}". {did_you_mean(alias, aliases, "aliases")}')
        newest = self.newest()
        if newest and alias == CHAMPION and newest.tags.get("gate") == "refused":
            raise RecmillError(
                f"{self.name} has no champion yet. Version {newest.number} was not promoted: "
                f"{newest.tags.get('gate_reason')}. Train a better one, or use it anyway with recmill promote --force "
                f"or --model models:/{self.name}/{newest.number}."
            )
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
