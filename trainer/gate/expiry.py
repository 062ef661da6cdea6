"""Removes old versions and their files from MLflow."""

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from trainer.gate.champions import protected
from trainer.settings import Pipeline
from trainer.tracking.registry import Registry, Version, connected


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
        own = client.get_model_version(registry.name, str(version.number))
        users = client.search_model_versions(f"run_id = '{version.run_id}'") if version.run_id else []
        shared = any(each.name != registry.name or each.version != own.version for each in users)
        owns_files = own.source.startswith("models:/m-") and not shared
        # Files go first: if this is interrupted, the version is still there to be found.
        if owns_files:
            get_artifact_repository(client.get_model_version_download_uri(own.name, own.version)).delete_artifacts()
        client.delete_model_version(own.name, own.version)
        if owns_files:
            client.delete_logged_model(own.source.removeprefix("models:/"))
