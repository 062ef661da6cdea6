"""Lets MLflow keep artifacts wherever a store may be, with the same credentials and no further client library."""

import importlib.util
import posixpath
import re
import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import fsspec
from mlflow.entities import FileInfo
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry as repositories

from features.locations import PYARROW_SCHEMES, Location

MLFLOWS_CLIENTS = {"s3": "boto3", "gs": "google.cloud.storage", "abfss": "azure.storage.filedatalake"}


class LocationArtifacts(ArtifactRepository):
    def __init__(self, artifact_uri: str, *others: Any, **named: Any) -> None:
        super().__init__(artifact_uri, *others, **named)
        # MLflow shortens scheme:///path to scheme:/path, which would pass for a relative path.
        self.root = Location.of(re.sub(r"^([^:/]+):/(?!/)", r"\1:///", artifact_uri))

    def _at(self, path: str | None) -> Location:
        return self.root.at(posixpath.normpath((self.root / (path or "")).path))

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        folder = self._at(artifact_path)
        folder.make_folder()
        with open(local_file, "rb") as source, (folder / Path(local_file).name).create() as target:
            shutil.copyfileobj(source, target, 2**23)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        for file in sorted(path for path in Path(local_dir).rglob("*") if path.is_file()):
            self.log_artifact(str(file), posixpath.join(artifact_path or "", file.parent.relative_to(local_dir)))

    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        folder = self._at(path)
        return [
            FileInfo(posixpath.relpath(info.path, self.root.path), not info.is_file, info.size)
            for info in ([] if folder.info().is_file else folder.children())
        ]

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        with self._at(remote_file_path).open() as source, open(local_path, "wb") as target:
            shutil.copyfileobj(source, target, 2**23)

    def delete_artifacts(self, artifact_path: str | None = None) -> None:
        self._at(artifact_path).remove()


@cache
def register_locations() -> None:
    """MLflow's own repository for a scheme still serves wherever it can."""
    theirs, known = (
        repositories.get_registered_artifact_repositories(),
        {*fsspec.available_protocols(), *fsspec.registry},
    )
    for scheme in {*PYARROW_SCHEMES, *known, *(f"fsspec+{name}" for name in known)}:
        if scheme not in theirs:
            repositories.register(scheme, LocationArtifacts)
        elif scheme in MLFLOWS_CLIENTS:
            repositories.register(scheme, partial(_either, theirs[scheme], MLFLOWS_CLIENTS[scheme]))


def _either(theirs: Any, client: str, artifact_uri: str, *others: Any, **named: Any) -> ArtifactRepository:
    try:
        usable = "?" not in artifact_uri and importlib.util.find_spec(client)  # MLflow's would ignore an endpoint there
    except ImportError:
        usable = None
    return (theirs if usable else LocationArtifacts)(artifact_uri, *others, **named)
