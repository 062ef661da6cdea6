"""Opens the export that a folder or an MLflow model URI names."""

import re
from pathlib import Path

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository

from features.runtime.errors import RecmillError
from features.tracking.artifact_folders import current_artifact_uri
from trainer.serving.loading import open_scorer
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import EXPORT_RECORD_FILE, Export
from trainer.serving.weights.tables import TableSharder
from trainer.tracking.artifacts import EXPORT_FOLDER, files_in
from trainer.tracking.connection import connected


def load_scorer(uri: str, tracking_uri: str | None = None, sharder: TableSharder | None = None) -> Scorer:
    """Loads a model for scoring, with its tables spread over devices if a `sharder` is given."""
    return open_scorer(open_export(uri, tracking_uri), sharder)


def open_export(uri: str, tracking_uri: str | None = None) -> Export:
    """Reads an export's record. Its other files are fetched as they are needed."""
    if Path(uri).is_dir():
        return _export_in(LocalArtifactRepository(str(Path(uri).absolute())), uri)
    if ":/" not in uri:
        raise RecmillError(
            f'"{uri}" is not a model. Give a folder, or a URI such as models:/NAME/3 or models:/NAME@champion.'
        )
    with connected(tracking_uri) as client:
        return _export_in(repository_at(client, _resolve_run_uri(client, uri)), uri)


def repository_at(client: MlflowClient, uri: str) -> ArtifactRepository:
    """Returns the artifacts at `uri`. A read-only copy of a project gets its own files, not the original's."""
    repository = get_artifact_repository(uri)
    recorded = (repository.repo if isinstance(repository, ModelsArtifactRepository) else repository).artifact_uri
    current = current_artifact_uri(client.tracking_uri, recorded)
    return repository if current == recorded else get_artifact_repository(current)


def _resolve_run_uri(client: MlflowClient, uri: str) -> str:
    """Resolves `runs:/RUN/NAME` once. MLflow would do so for each file, against whichever server is then set."""
    match = re.fullmatch(r"runs:/(\w+)/([\w.-]+)/?", uri)
    if not match:
        return uri
    run_id, name = match.groups()
    run = client.get_run(run_id).info
    logged = client.search_logged_models([run.experiment_id], f"name = '{name}' and source_run_id = '{run_id}'")
    return str(logged[0].artifact_location) if logged else f"{run.artifact_uri}/{name}"


def _export_in(repository: ArtifactRepository, uri: str) -> Export:
    try:
        for folder in (EXPORT_FOLDER, ""):  # `uri` names an MLflow model, or the export's folder itself
            files = files_in(repository, folder)
            if EXPORT_RECORD_FILE in files.names():
                return Export(files)
    except OSError as error:
        raise RecmillError(f"Cannot fetch the files of {uri}: {error}") from None
    raise RecmillError(f"{uri} is not a recmill model: it has no {EXPORT_RECORD_FILE}.")
