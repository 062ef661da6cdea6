"""Removes old versions, and logged models that became no version, from MLflow with their files."""

import time

from mlflow import MlflowClient
from mlflow.entities import LoggedModel

from features.store.maintenance.orphan_files import ABANDONED_AFTER_SECONDS
from trainer.config.pipeline import Pipeline
from trainer.gate.champions import protected
from trainer.tracking.artifacts import files_in
from trainer.tracking.connection import connected
from trainer.tracking.liveness import has_ended
from trainer.tracking.loading import repository_at
from trainer.tracking.logged_model import EXPORT_FOLDER
from trainer.tracking.registry import Registry, Version, versions_of_run


def expire_versions(pipeline: Pipeline, keep: int, dry_run: bool) -> list[int]:
    """All but the newest `keep`, any with an alias, and the former champions that a rollback may want. Runs stay."""
    registry = Registry(pipeline)
    expired = []
    for version in registry.versions()[keep:]:
        # Asked anew for each, as someone may be moving an alias meanwhile.
        if version in protected(pipeline):
            continue
        expired.append(version.number)
        if not dry_run:
            _remove(registry, version)
    return sorted(expired)


def _remove(registry: Registry, version: Version) -> None:
    with connected(registry.uri) as client:
        found = client.get_model_version(registry.name, str(version.number))
        users = {(each.name, each.version) for each in versions_of_run(client, version.run_id)}
        # An answer that lacks this version could lack another that shares its files.
        owns_files = found.source.startswith("models:/m-") and users == {(found.name, found.version)}
        # Files go first: if this is interrupted, the version is still there to be found.
        if owns_files:
            repository_at(client, client.get_model_version_download_uri(found.name, found.version)).delete_artifacts()
        client.delete_model_version(found.name, found.version)
        if owns_files:
            client.delete_logged_model(found.source.removeprefix("models:/"))


def remove_unregistered(pipeline: Pipeline, dry_run: bool) -> list[str]:
    """Gives their ids. A model that another tool logged stays, as does one that a job may yet register."""
    registry, removed = Registry(pipeline), []
    if not dry_run:
        registry.end_dead_runs()
    with connected(registry.uri) as client:
        models = map(client.get_logged_model, registry.unregistered_model_ids())
        abandoned = [model for model in models if model.name == "model" and _is_abandoned(client, model)]
        # Searches that miss the versions with an alias could miss any.
        if not abandoned or not set(registry.aliases().values()) <= {each.number for each in registry.versions()}:
            return []
        unregistered = registry.unregistered_model_ids()  # anew, as a job may have registered its model and ended since
        for model in (model for model in abandoned if model.model_id in unregistered):
            repository = repository_at(client, model.artifact_location)
            exported = bool(files_in(repository, EXPORT_FOLDER).names())
            if not exported and (model.status == "READY" or repository.list_artifacts()):
                continue
            removed.append(model.model_id)
            if not dry_run:
                if exported:
                    repository.delete_artifacts()
                client.delete_logged_model(model.model_id)
    return removed


def _is_abandoned(client: MlflowClient, model: LoggedModel) -> bool:
    if model.source_run_id:
        return has_ended(client, client.get_run(model.source_run_id))
    return bool(model.creation_timestamp / 1000 < time.time() - ABANDONED_AFTER_SECONDS)
