"""A registered model as Spark reaches it: through `mlflow.pyfunc`, once for each Python worker."""

import importlib
import posixpath
import re
import shutil
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.tracking.artifact_folders import current_artifact_uri, relocate_artifacts
from features.tracking.database import is_missing_or_empty
from features.tracking.uri import absolute_uri, require_driver, sqlite_file

ONLY_MLFLOW_READS = ("http", "https", "mlflow-artifacts", "dbfs", "runs", "models", "ftp", "sftp", "wasbs", "r2", "b2")


def _mlflow() -> Any:
    # This switches MLflow's telemetry off. It also makes a model score with the installed code: the copy that it
    # carries could be of another release than the `features` that is loaded already.
    importlib.import_module("trainer")
    return importlib.import_module("mlflow")


def _ready(tracking_uri: str, model_uri: str) -> str:
    """The tracking URI as executors can use it, once its records name this project's own files."""
    require_driver(tracking_uri)
    if file := sqlite_file(tracking_uri):
        if is_missing_or_empty(file):
            raise RecmillError(f"There is no {model_uri}: {file} has no models. Run recmill run, or give --model.")
        relocate_artifacts(file)
    return absolute_uri(tracking_uri)


@dataclass(frozen=True)
class PinnedModel:
    """It stays the same model for a whole job, though an alias may move meanwhile."""

    uri: str
    files: str
    tracking_uri: str

    @classmethod
    def of(cls, uri: str, tracking_uri: str) -> "PinnedModel":
        """Resolves a folder or an MLflow URI. An alias is fixed to the version that it names at this moment."""
        if uri.startswith(("models:/", "runs:/")):
            tracking_uri = _ready(tracking_uri, uri)
        if not (named := re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@([^/]+))", uri)):
            if ":/" not in uri and not Path(uri).is_dir():
                raise RecmillError(f'"{uri}" is not a model. Give a folder, or a URI such as models:/NAME/3.')
            return cls(uri, uri if ":/" in uri else str(Path(uri).absolute()), tracking_uri)
        mlflow, (name, number, alias) = _mlflow(), named.groups()
        try:
            client = mlflow.MlflowClient(tracking_uri, tracking_uri)
            number = number or client.get_model_version_by_alias(name, alias).version
            files = current_artifact_uri(tracking_uri, client.get_model_version_download_uri(name, number))
            return cls(f"models:/{name}/{number}", files, tracking_uri)
        except mlflow.MlflowException as error:
            raise RecmillError(f"There is no {uri}: {error.message}. Run recmill run, or give --model.") from None

    def scorer(self, job: str) -> Any:
        """Returns the loaded model, which a worker process keeps for the length of a `job`."""
        return _loaded(self, job)


@lru_cache(1)
def _loaded(model: PinnedModel, job: str) -> Any:
    mlflow = _mlflow()
    scheme, _, path = model.files.partition(":")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if scheme in ONLY_MLFLOW_READS:
                mlflow.set_tracking_uri(model.tracking_uri)
                return mlflow.pyfunc.load_model(model.files, dst_path=scratch).unwrap_python_model().scorer
            remote = bool(path) and scheme != "file"
            folder = _copied(Location.of_mlflow(model.files), scratch) if remote else model.files
            return mlflow.pyfunc.load_model(folder).unwrap_python_model().scorer
        except (mlflow.MlflowException, OSError, AttributeError) as error:
            reason = " ".join(str(error).split())
            raise RecmillError(f"An executor cannot load {model.uri} as a recmill model: {reason}") from None


def _copied(folder: Location, target: str) -> str:
    """With the store's own credentials, so that executors need no cloud client of MLflow's."""
    for info in (info for info in folder.children(recursive=True) if info.is_file):
        copy = Path(target, posixpath.relpath(info.path, folder.path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        with folder.at(info.path).open() as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file, 2**23)
    return target
