"""`recmill gc`: applies retention, and removes what nothing needs."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

from rich.filesize import decimal

from features.columns.days import Days, describe_days
from features.io.locations import Location
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.maintenance import orphan_files
from features.store.maintenance.ownership import require_same_source
from features.store.maintenance.retention import plan_retention
from features.store.maintenance.writer_lease import WriterLease, hold_writer_lease
from features.store.staleness import days_to_refresh
from features.store.store import Store
from features.tracking.database import is_missing_or_empty
from features.tracking.uri import sqlite_file
from recmill import environment
from trainer.checkpoint.records import CheckpointRecords, model_names, newest_checkpoints
from trainer.config.pipeline import Pipeline


def collect_garbage(pipeline: Pipeline, dry_run: bool = False) -> dict[str, Any]:
    store = Store(pipeline.data.store)
    if pipeline.data.built_by:
        return _own_leftovers(pipeline, store, dry_run)
    require_same_source(pipeline.data, store.manifests())
    with nullcontext() if dry_run else hold_writer_lease(store.root, "gc") as claim:
        in_mlflow = _clean_mlflow(pipeline, dry_run)  # first, as that may let checkpoints go
        return _collect(pipeline, store, claim) | in_mlflow


def _own_leftovers(pipeline: Pipeline, store: Store, dry_run: bool) -> dict[str, Any]:
    """With `features_from`, the days are another pipeline's to look after."""
    in_mlflow, entries = _clean_mlflow(pipeline, dry_run), _surplus_checkpoints(pipeline, store, dry_run)
    sizes = [own.size or 0 for entry in entries for own in orphan_files.list_files(entry)]
    for entry in entries if not dry_run else ():
        entry.remove()
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {plural(len(sizes), 'file')} of checkpoints. The days are for {pipeline.data.built_by} to remove.")
    nothing: dict[str, Any] = {"expired_days": [], "expired_maps": [], "kept_for": {}}
    return {"files": len(sizes), "bytes": sum(sizes), **in_mlflow, **nothing}


def _clean_mlflow(pipeline: Pipeline, dry_run: bool) -> dict[str, Any]:
    versions = _expired_versions(pipeline, dry_run)
    return {"expired_versions": versions, "unregistered_models": _unregistered_models(pipeline, dry_run)}


def _unregistered_models(pipeline: Pipeline, dry_run: bool) -> list[str]:
    """What killed jobs left in MLflow. Its absence does not stop the rest of gc."""
    if not environment.can_score():
        return []
    try:
        if (database := sqlite_file(pipeline.tracking_uri)) and is_missing_or_empty(database):
            return []
        from trainer.gate.expiry import remove_unregistered

        models = remove_unregistered(pipeline, dry_run)
    except RecmillError as error:
        warn(f"{error} So what killed jobs left in MLflow stays.")
        return []
    if models:
        say(f"{'Would remove' if dry_run else 'Removed'} {plural(len(models), 'logged model')} that no version has.")
    return models


def _expired_versions(pipeline: Pipeline, dry_run: bool) -> list[int]:
    if not (keep := pipeline.data.retention.versions):
        return []
    environment.require_scoring()
    from trainer.gate.expiry import expire_versions

    if versions := expire_versions(pipeline, keep, dry_run):
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb} {plural(len(versions), 'model version')}: {', '.join(map(str, versions))}.")
    return versions


def _surplus_checkpoints(pipeline: Pipeline, store: Store, dry_run: bool) -> list[Location]:
    """MLflow is asked first, as an alias may have been moved there."""
    records, keep = CheckpointRecords.of(store, pipeline.data.name), pipeline.data.retention.checkpoints
    pinned: set[str] | None = None  # then the store's own pins count
    if records.surplus(pipeline.train, keep, set()) and environment.can_score():
        from trainer.gate.champions import wanted_checkpoints
        from trainer.tracking.registry import Registry

        try:
            # An MLflow that knows of no version, such as a database that is on another machine, frees no checkpoint.
            if Registry(pipeline).newest():
                pinned = wanted_checkpoints(pipeline)
        except RecmillError as error:
            warn(f"{error} So every checkpoint stays.")
            return []
        if pinned is not None and not dry_run:
            records.pin(pinned)
    return records.surplus(pipeline.train, keep, pinned)


def _require_visible_checkpoints(store: Store, name: str) -> None:
    """A model whose checkpoints are not seen would lose the days that it has yet to train on."""
    root = store.root / "checkpoints"
    for folder in (root, *(root / model for model in model_names(store, name))):
        folder.require_working_listing()


def _collect(pipeline: Pipeline, store: Store, claim: WriterLease | None) -> dict[str, Any]:
    """Without a claim it only reports."""
    rules, before = pipeline.data.retention, store.manifests()
    if claim and (rules.days or rules.map_days):
        _require_visible_checkpoints(store, pipeline.data.name)
    needs = {name: record.needs(before) for name, record in newest_checkpoints(store, pipeline.data.name).items()}
    to_mend = days_to_refresh(before, Days())
    changed = plan_retention(before, rules, {*to_mend, *(day for days in needs.values() for day in days)})
    after = before | {manifest.day: manifest for manifest in changed}
    paths = orphan_files.find_orphans(store, before, changed)
    entries = [("checkpoints", own) for own in _surplus_checkpoints(pipeline, store, not claim)]
    entries += [
        ("scores", own)
        for own in orphan_files.score_staging_folders(store.root / "scores")
        if orphan_files.is_abandoned(own)
    ]
    sizes, files = Counter[str](), len(paths)
    for path, size in paths.items():
        sizes[path.partition("/")[0]] += size
    for area, entry in entries:
        own = orphan_files.list_files(entry)
        sizes[area] += sum(each.size or 0 for each in own)
        files += len(own)

    if claim:
        claim.untidy = True
        for manifest in changed:  # first, so that no manifest ever names a file that is gone
            claim.confirm()
            store.commit(manifest.model_copy(update={"job": manifest.job.model_copy(update={"id": claim.job})}))
        claim.confirm()
        orphan_files.remove_files(store, paths)
        for _, entry in entries:
            entry.remove()
        claim.untidy = False

    verb = "Removed" if claim else "Would remove"
    expired = [m.day for m in changed if m.expired_rows is not None and before[m.day].expired_rows is None]
    unmapped = [m.day for m in changed if m.maps != before[m.day].maps]
    for what, days in (("rows", expired), ("maps", unmapped)):
        if days:
            say(f"{verb} the {what} of {describe_days(days)}.")
    spared = {m.day for m in plan_retention(before, rules, ()) if m.expired_rows and after[m.day].rows}
    kept_for = {name: sorted(spared.intersection(days)) for name, days in needs.items() if spared.intersection(days)}
    for name, days in kept_for.items():
        folder = store.root / "checkpoints" / name
        say(f"Keeping {describe_days(days)} for the model {name} to train on. If it is given up, delete {folder}.")
    if days := sorted(spared.intersection(to_mend)):
        say(f"Keeping {describe_days(days)} until the stale days are mended: recmill fg --start {to_mend[0]}")
    areas = ", ".join(f"{area} {decimal(size)}" for area, size in sizes.most_common())
    say(f"{verb} {plural(files, 'file')}: {areas}." if files else "Nothing to remove.")
    if not (rules.days or rules.map_days or rules.checkpoints or rules.versions):
        say("Every day and checkpoint stays, as the pipeline file has no `retention`.")
    return {
        "files": files,
        "bytes": sizes.total(),
        "expired_days": list(map(str, expired)),
        "expired_maps": list(map(str, unmapped)),
        "kept_for": {name: list(map(str, days)) for name, days in kept_for.items()},
    }
